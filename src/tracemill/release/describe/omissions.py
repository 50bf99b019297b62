"""Count what a release left out, and say how to include it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracemill.engine.tasks import Result
from tracemill.folder.manifest import ViewEntry
from tracemill.model.numbers import counted
from tracemill.options.release import ReleaseOptions
from tracemill.release.left_out import Selection
from tracemill.release.redaction.attachments import ATTACHMENT
from tracemill.release.rewrite.recorded_tokens import NOT_DECODED, OTHER_TEXT
from tracemill.release.rewrite.unseen import BEHIND_AN_ATTACHMENT

_BY_LOGGED_TEXT = "--no-redact tokens judges them by the logged text alone."


class Omissions(NamedTuple):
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
        lost = self._places(BEHIND_AN_ATTACHMENT, self.shortened)
        if lost or self.attachments:
            behind = f", and so were the replies behind them: {lost}" if lost else ""
            remedy = (
                "--keep-images takes only images that can be read."
                if options.keep_images
                else "--keep-images publishes the pixels of images."
            )
            advice.append(
                f"images or other binary attachments cannot be searched and were left out{behind}. {remedy} "
                "A build with --strip attachments trains those replies without them."
            )
        if lost := self._places(NOT_DECODED, self.stripped[NOT_DECODED]):
            advice.append(
                f"recorded token ids were left out, since they may spell what the logged text lacks: {lost}. "
                f"To search and publish them, name the model's tokenizer with --tokenizer. {_BY_LOGGED_TEXT}"
            )
        if lost := self._places(OTHER_TEXT, self.stripped[OTHER_TEXT]):
            advice.append(
                f"recorded token ids were left out, since the tokenizer does not decode them to the logged reply: "
                f"{lost}. Name the model's own with --tokenizer. {_BY_LOGGED_TEXT}"
            )
        return advice

    def _places(self, reason: str, in_tables: int) -> str:
        tables = [f"{counted(in_tables, 'trace')} in tables and exports"] if in_tables else []
        return ", ".join([*self.from_views.get(reason, ()), *tables])


def count(selection: Selection, shards: Sequence[Result], views: Mapping[str, ViewEntry]) -> Omissions:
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
