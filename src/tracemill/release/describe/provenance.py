"""The manifest of a release: what the build says of itself, less everything local, and what the release changed."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from tracemill.engine.tasks import Result
from tracemill.folder.manifest import Manifest, ViewEntry
from tracemill.model.ids import stable_id
from tracemill.options import VIEWS
from tracemill.options.building import Options
from tracemill.options.parsing import declared, parse_options
from tracemill.options.release import ReleaseOptions
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor
from tracemill.views.counts import ViewCounts, length_bucket, manifest_entry, summed

_SCANNER = "kingfisher-secret-scanner"
_MUCH = 0.1


class Cleaner:
    """For the few strings that pass from the build's manifest into the release's."""

    def __init__(self, built: Manifest, redactor: Redactor) -> None:
        self._redactor, options = redactor, parse_options(Options, built["options"])
        paths = [*options.paths(), *(pattern for pattern in options.ignore if pattern.startswith(("/", "~", "s3:")))]
        if options.tokenizer and not _is_hub_name(options.tokenizer):
            paths.append(options.tokenizer)
        self._paths = sorted(paths, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for path in self._paths:
            text = text.replace(path, os.path.basename(path.rstrip("/\\")))
        return self._redactor.redact_one(text)

    def reasons(self, counts: Mapping[str, int]) -> dict[str, int]:
        cleaned = Counter[str]()
        for reason, count in counts.items():
            cleaned[self(reason)] += count
        return dict(cleaned)


def build_options(built: Manifest, clean: Cleaner) -> dict[str, Any]:
    def cleaned(value: Any) -> Any:
        if type(value) is dict:
            return {clean(key): item for key, item in value.items()}
        return clean(value) if type(value) is str else list(map(cleaned, value)) if type(value) is list else value

    # The other options hold our own words, or names that the files have too.
    typed = {name for name, option in declared(Options).items() if option.type is str or option.flag.path}
    typed = (typed | {"mix"}) - {"views", "exports", "format"}
    return {name: cleaned(value) if name in typed else value for name, value in built["options"].items()}


def view_entries(built: Manifest, results: Sequence[Result], clean: Cleaner) -> dict[str, ViewEntry]:
    entries = {}
    for view, entry in built["views"].items():
        earlier = ViewCounts(
            traces_kept=entry["traces_kept"],
            traces_left_out=clean.reasons(entry["traces_left_out"]),
            rows_left_out=clean.reasons(entry["rows_left_out"]),
        )
        parts = [result.metadata["views"][view] for result in results if view in result.metadata["views"]]
        changes = [msgspec.convert(part, ViewCounts, str_keys=True) for part in parts]
        entries[view] = manifest_entry([earlier, *changes])
        if "sources" in entry and not any(part.traces_left_out or part.rows_left_out for part in changes):
            # As they were built, and summed, since the name of a source is a local path.
            total = summed(entry["sources"].values())
            entries[view]["sources"] = {"all": total | {"tokens_lost": clean.reasons(total["tokens_lost"])}}
    return entries


def provenance(built: Manifest, models: Sequence[str], clean: Cleaner) -> dict[str, Any]:
    """Sources are given by format, since a file's name is a local path."""
    sources: dict[str, Counter[str]] = {}
    for file in built["inputs"]:
        sources.setdefault(file["format"], Counter()).update(files=1, bytes=file["bytes"], records=file["records"])
    return {
        "built_with": built["version"],
        "build": stable_id(built["files"]),
        "sources": {name: dict(totals) for name, totals in sorted(sources.items())},
        "models": sorted({clean(_last_part(model)) for model in models}),
    }


def redaction_entry(options: ReleaseOptions, policy: Policy) -> dict[str, Any]:
    return {
        "kinds": sorted(options.kinds | ({"secret"} if policy.given else set()))
        + (["listed"] if policy.listed else []),
        "scanner": {"name": _SCANNER, "version": version(_SCANNER)} if "secret" in options.kinds else None,
        "names_model": _model_name(options.names_model) if "name" in options.kinds else None,
        "listed_strings": len(policy.listed),
        "allowed_strings": len(options.allow),
        "keeps_images": options.keep_images,
        "decodes_tokens": options.decodes_tokens,
    }


def loss_warnings(built: Manifest, views: Mapping[str, Mapping[str, Any]]) -> list[str]:
    warnings = []
    for view, entry in views.items():
        before = sum(built["views"][view]["rows"].values())
        if (lost := before - sum(entry["rows"].values())) > _MUCH * before:
            warnings.append(
                f"the view {view} lost {lost:,} of its {before:,} rows ({lost / before:.0%}), which could "
                "not be searched or redacted." + (" What is left may be a biased sample." if lost < before else "")
            )
        longest = entry["tokens"]["max"] if entry["tokens"] and VIEWS[view].on_release == "retokenize" else 0
        if (limit := built["options"].get("max_tokens")) and longest > length_bucket(limit):
            warnings.append(
                f"redaction made rows of {view} longer than --max-tokens {limit:,}: the longest has about "
                f"{longest:,} tokens. Allow for that in the trainer, or build with a lower limit."
            )
    return warnings


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.:-]*(/[\w.:-]+)?", name)) and not os.path.exists(name)


def _model_name(name: str) -> str:
    return name if _is_hub_name(name) else os.path.basename(os.path.abspath(name))


def _last_part(model: str) -> str:
    """A checkpoint is often named by its folder."""
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1] if re.match(r"[/~.]|\w:\\|\w+://", model) else model
