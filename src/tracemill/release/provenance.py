"""Makes the entries of a release's manifest.

They are what the build says of itself, less everything local, and what the release changed or left out.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec

from tracemill.engine.tasks import Result
from tracemill.folder.manifest import Manifest, ViewEntry
from tracemill.model.ids import stable_id
from tracemill.model.numbers import counted
from tracemill.options.building import Options
from tracemill.options.parsing import declared, parse_options
from tracemill.options.release import ReleaseOptions
from tracemill.release.left_out import Omission, Selection
from tracemill.release.redaction.attachments import ATTACHMENT
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor
from tracemill.views.counts import ViewCounts, manifest_entry, summed

_SCANNER = "kingfisher-secret-scanner"
# A view that loses more than this share of its rows gets a warning.
_LARGE_LOSS = 0.1

_BY_LOGGED_TEXT = "--no-redact tokens judges them by the logged text alone."


class Cleaner:
    """A function that shortens local paths and redacts, for the strings that pass from the build's manifest."""

    def __init__(self, built: Manifest, redactor: Redactor) -> None:
        self._redactor = redactor
        options = parse_options(Options, built["options"])
        paths = [*options.paths(), *(pattern for pattern in options.ignore if pattern.startswith(("/", "~", "s3:")))]
        if options.tokenizer and not _is_hub_name(options.tokenizer):
            paths.append(options.tokenizer)
        self._paths = sorted(paths, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for path in self._paths:
            text = text.replace(path, os.path.basename(path.rstrip("/\\")))
        return self._redactor.redact_one(text)

    def reasons(self, counts: Mapping[str, int]) -> dict[str, int]:
        """Returns the counts with each reason cleaned. Reasons that become the same are added up."""
        cleaned = Counter[str]()
        for reason, count in counts.items():
            cleaned[self(reason)] += count
        return dict(cleaned)


def build_options(built: Manifest, clean: Cleaner) -> dict[str, Any]:
    """Returns the build's options, with every text that the user typed cleaned."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(key): item for key, item in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        return clean(value) if isinstance(value, str) else value

    # The other options hold our own words, or names that the files have too.
    typed = {name for name, option in declared(Options).items() if option.type is str or option.flag.path}
    typed = (typed | {"mix"}) - {"views", "exports", "format"}
    return {name: cleaned(value) if name in typed else value for name, value in built["options"].items()}


def view_entries(built: Manifest, results: Sequence[Result], clean: Cleaner) -> dict[str, ViewEntry]:
    """Returns each view's entry: the build's counts together with what the shards' tasks changed."""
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
            # The build's counts by source still hold. They are summed, since the name of a source is a local path.
            total = summed(entry["sources"].values())
            entries[view]["sources"] = {"all": total | {"tokens_lost": clean.reasons(total["tokens_lost"])}}
    return entries


def provenance(built: Manifest, models: Sequence[str], clean: Cleaner) -> dict[str, Any]:
    """Returns what the release was made from. Sources are given by format, since a file's name is a local path."""
    sources: dict[str, Counter[str]] = {}
    for file in built["inputs"]:
        sources.setdefault(file["format"], Counter()).update(files=1, bytes=file["bytes"], records=file["records"])
    return {
        "built_with": built["version"],
        "build": stable_id(built["files"]),
        "sources": {name: dict(totals) for name, totals in sorted(sources.items())},
        "models": sorted({clean(_without_folder(model)) for model in models}),
    }


def redaction_entry(options: ReleaseOptions, policy: Policy) -> dict[str, Any]:
    """Returns what was sought, and by what means."""
    kinds = sorted(options.kinds | {"secret"} if policy.given else options.kinds)
    return {
        "kinds": [*kinds, "listed"] if policy.listed else kinds,
        "scanner": {"name": _SCANNER, "version": version(_SCANNER)} if "secret" in options.kinds else None,
        "names_model": _model_name(options.names_model) if "name" in options.kinds else None,
        "listed_strings": len(policy.listed),
        "allowed_strings": len(options.allow),
        "keeps_images": options.keep_images,
        "decodes_tokens": options.decodes_tokens,
    }


def loss_warnings(built: Manifest, views: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Returns warnings for the views that lost many rows."""
    warnings = []
    for view, entry in views.items():
        before = sum(built["views"][view]["rows"].values())
        if (lost := before - sum(entry["rows"].values())) > _LARGE_LOSS * before:
            warnings.append(
                f"the view {view} lost {lost:,} of its {before:,} rows ({lost / before:.0%}), which could "
                "not be searched, redacted or fitted."
                + (" What is left may be a biased sample." if lost < before else "")
            )
    return warnings


def _is_hub_name(name: str) -> bool:
    """Tells whether a name is that of a model on the Hub, and not a local folder."""
    return bool(re.fullmatch(r"\w[\w.:-]*(/[\w.:-]+)?", name)) and not os.path.exists(name)


def _model_name(name: str) -> str:
    return name if _is_hub_name(name) else os.path.basename(os.path.abspath(name))


def _without_folder(model: str) -> str:
    """Returns the last part of a model's name if that is a path, as a checkpoint's often is."""
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1] if re.match(r"[/~.]|\w:\\|\w+://", model) else model


class Omissions(NamedTuple):
    """What a release left out, in numbers."""

    selection: Selection
    # The cells that hold a mark where an attachment was.
    attachments: int
    # The traces that end at an attachment in the tables and their exports.
    shortened: int
    # By reason, the traces that have no per-token arrays there.
    stripped: Counter[str]
    # By reason, what each view lost, as in "2 traces of rl".
    from_views: dict[str, list[str]]

    def manifest_counts(self) -> dict[str, int]:
        return {
            "traces_not_selected": self.selection.traces,
            "runs_not_selected": self.selection.runs,
            "attachments_removed": self.attachments,
            "traces_shortened": self.shortened,
            "traces_without_tokens": self.stripped.total(),
        }

    def warnings(self) -> list[str]:
        """Returns what the readers of the release must know too."""
        warnings = []
        if self.shortened:
            warnings.append(f"tables and exports end {counted(self.shortened, 'trace')} at an attachment")
        if stripped := self.stripped.total():
            warnings.append(f"tables and exports hold no tokens of {counted(stripped, 'trace')}")
        return warnings

    def advice(self, options: ReleaseOptions) -> list[str]:
        """Returns, for the one who releases, what was left out unsearched and how to include it."""
        advice = []
        lost = self._places(Omission.BEHIND_AN_ATTACHMENT, self.shortened)
        if lost or self.attachments:
            behind = f", and so were the replies behind them: {lost}" if lost else ""
            remedy = (
                "--keep-images takes only images that can be read."
                if options.keep_images
                else "--keep-images publishes the pixels of images."
            )
            advice.append(
                f"images or other binary attachments cannot be searched and were left out{behind}. {remedy} "
                "A build with --strip attachments trains those replies without them, unless a text spells the file out."
            )
        if lost := self._places(Omission.NOT_DECODED, self.stripped[Omission.NOT_DECODED]):
            advice.append(
                f"recorded token ids were left out, since they may spell what the logged text lacks: {lost}. "
                f"To search and publish them, name the model's tokenizer with --tokenizer. {_BY_LOGGED_TEXT}"
            )
        if lost := self._places(Omission.OTHER_TEXT, self.stripped[Omission.OTHER_TEXT]):
            advice.append(
                f"recorded token ids were left out, since the tokenizer does not decode them to the logged reply: "
                f"{lost}. Name the model's own with --tokenizer. {_BY_LOGGED_TEXT}"
            )
        return advice

    def _places(self, reason: str, in_tables: int) -> str:
        """Spells where something was left out for one reason, as in `2 traces of rl`."""
        tables = [f"{counted(in_tables, 'trace')} in tables and exports"] if in_tables else []
        return ", ".join([*self.from_views.get(reason, ()), *tables])


def count_omissions(selection: Selection, shards: Sequence[Result], views: Mapping[str, ViewEntry]) -> Omissions:
    """Adds up what the tasks of all shards left out."""
    from_views: dict[str, list[str]] = {}
    for view, entry in views.items():
        for unit, losses in (("trace", entry["traces_left_out"]), ("row", entry["rows_left_out"])):
            for reason, number in losses.items():
                from_views.setdefault(reason, []).append(f"{counted(number, unit)} of {view}")
    return Omissions(
        selection=selection,
        attachments=sum(shard.metadata["places"].get(ATTACHMENT, 0) for shard in shards),
        shortened=sum(shard.metadata["shortened"] for shard in shards),
        stripped=sum((Counter(shard.metadata["stripped"]) for shard in shards), Counter()),
        from_views=from_views,
    )
