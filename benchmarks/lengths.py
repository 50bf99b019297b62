"""Compare the estimate of tokens with real tokenizers: on kinds of text, and on the rows built from some logs.

python benchmarks/lengths.py [LOGS...]

Each figure is the estimate divided by the real count, so one below 1 is an estimate that fell short.
"""

import base64
import gettext
import json
import random
import sys
import sysconfig
import tempfile
import time
import uuid
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tracemill
from tracemill.views.tokens import estimate
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import text_only

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "allenai/OLMo-2-0425-1B-Instruct"]
TEMPLATES = ["qwen3_training.jinja", "qwen2_5.jinja"]
LANGUAGES = {
    "Other languages in Latin script": "de fr es it pt_BR pl fi tr id vi sv ro",
    "Cyrillic, Greek, Hebrew, Arabic": "ru uk bg el he ar fa",
    "Indic, Thai, Georgian": "hi bn ta te th ka",
    "Chinese, Japanese, Korean": "zh_CN zh_TW ja ko",
}
PIECE = 3000
chance = random.Random(1)


def pieces(text, most):
    found = [text[at : at + PIECE] for at in range(0, len(text) - PIECE, PIECE)]
    return chance.sample(found, min(most, len(found)))


def of_files(paths):
    return pieces("\n".join(path.read_text(errors="replace")[:30_000] for path in sorted(paths)[:200]), 40)


def translations(language):
    """Returns the messages of GTK 3 and GNU tools in this language, where their catalogues are installed."""
    found = (
        gettext.translation(name, "/usr/share/locale", [language], fallback=True) for name in ("gtk30", "tar", "bash")
    )
    texts = (text for each in found for key, text in getattr(each, "_catalog", {}).items() if key)
    return "\n".join(text for text in texts if len(text) > 20 and "%" not in text)


def generated(*makers):
    return [piece for make in makers for piece in pieces("".join(make() for _ in range(2000)), 3)]


def kinds_of_text():
    from pydoc_data.topics import topics

    root = Path(__file__).parent.parent
    yield "English", pieces("\n".join(topics.values()), 40)
    yield "Python", of_files(Path(np.__file__).parent.glob("*/*.py"))
    yield "C", of_files(Path(sysconfig.get_path("include")).glob("**/*.h"))
    yield "JSON", of_files((root / "data-samples").glob("**/*.json*"))
    yield "Numbers", generated(lambda: f"{chance.random() * 100:.3f},", lambda: f"{chance.randrange(999)} ")
    yield (
        "Base64, hashes, UUIDs",
        generated(
            lambda: base64.b64encode(chance.randbytes(30)).decode(),
            lambda: chance.randbytes(20).hex() + "\n",
            lambda: f"{uuid.UUID(bytes=chance.randbytes(16))} ",
        ),
    )
    for kind, languages in LANGUAGES.items():
        yield kind, [piece for language in languages.split() for piece in pieces(translations(language), 3)]


def session_rows(logs):
    """Yields the estimate and the rendered text of each window of 16k tokens, under each template."""
    from transformers.utils.chat_template_utils import render_jinja_template

    with tempfile.TemporaryDirectory() as folder:
        options = {"max_tokens": "16k", "overflow": "window", "max_tool_output": "1k", "workers": 1}
        rows = tracemill.build(logs, f"{folder}/out", **options).view("sft").collect().to_dicts()
    for name in TEMPLATES:
        template = (Path(find_spec("trl").origin).with_name("chat_templates") / name).read_text()
        for row in rows:
            said, tools = row["prompt"] + row["completion"], row["tools"] or []
            messages = [json.loads(text_only(message)) for message in said]
            (text,), _ = render_jinja_template([messages], list(map(json.loads, tools)), chat_template=template)
            yield Ruler(None).estimate(said, tools), text


def report(kind, samples, tokenizers):
    cells = []
    for tokenizer in tokenizers:
        ratios = [guess / len(tokenizer.encode(text, add_special_tokens=False)) for guess, text in samples]
        cells.append(f"{min(ratios):.2f}, {np.median(ratios):.2f}")
    print(f"| {kind} | {len(samples)} | {' | '.join(cells)} |")


def main():
    tokenizers = [Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")) for model in MODELS]
    print(f"| Text | Samples | {' | '.join(MODELS)} |  (lowest, median)")
    if sys.argv[1:]:
        report("Rows of sessions", list(session_rows(sys.argv[1:])), tokenizers)
    everything = []
    for kind, texts in kinds_of_text():
        if texts:
            report(kind, [(Ruler(None).count(text), text) for text in texts], tokenizers)
            everything += [text.encode() for text in texts] * 20
    data, offsets = b"".join(everything), np.cumsum([0, *map(len, everything)])
    began = time.process_time()
    estimate.costs(memoryview(data), offsets)
    print(f"{len(data) / 1e6 / (time.process_time() - began):.0f} MB a second")


if __name__ == "__main__":
    main()
