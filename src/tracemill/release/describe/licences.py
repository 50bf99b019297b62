"""The licence ids that the Hugging Face Hub takes in a card: https://huggingface.co/docs/hub/repositories-licenses"""

from difflib import SequenceMatcher

_ON_THE_HUB = """
mit apache-2.0 cc-by-4.0 cc-by-sa-4.0 cc-by-nc-4.0 cc-by-nc-sa-4.0 cc-by-nc-nd-4.0 cc-by-nd-4.0 cc0-1.0 gpl-3.0 other
afl-3.0 agpl-3.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0 bigscience-openrail-m
bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-nc-2.0
cc-by-nc-3.0 cc-by-nc-nd-3.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-sa-3.0 cdla-permissive-1.0 cdla-permissive-2.0
cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2
fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 grok2-community h-research intel-research isc lgpl lgpl-2.1
lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1
openmdw-1.0 openrail openrail++ osl-3.0 pddl postgresql unknown unlicense wtfpl zlib
""".split()


def licence_warnings(licence: str | None) -> list[str]:
    """Only a warning, since the Hub's list grows."""
    if licence is None or licence in _ON_THE_HUB:
        return []
    # Letter for letter, `mit-licence` is nearest to `unlicense`.
    typed = licence.replace("licence", "").replace("license", "").strip("-_") if licence[:2] != "un" else licence
    nearest = max(_ON_THE_HUB, key=lambda known: (known.startswith(typed), SequenceMatcher(None, typed, known).ratio()))
    return [
        f"--license {licence} is not on the Hub's list, so an upload may be refused. The nearest is {nearest}; "
        "for terms of your own, use other."
    ]
