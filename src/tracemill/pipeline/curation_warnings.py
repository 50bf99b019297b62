"""Warn of rows that would teach the wrong thing, or cost far more to train than they need to."""

from collections import Counter
from collections.abc import Iterator, Mapping

from tracemill.options import Options
from tracemill.views.counts import ViewCounts
from tracemill.views.trace_rows import DISTINCT, UNDECLARED, WRITTEN

_MULTIPLIED = 1.5


def curation_warnings(counts: Mapping[str, list[ViewCounts]], options: Options) -> Iterator[str]:
    totals = {view: sum((Counter(part.remarks) for part in parts), Counter[str]()) for view, parts in counts.items()}
    if view := next((view for view in totals if totals[view][UNDECLARED]), None):
        remedy = "The file of --tools lacks their schemas. Add them there, or leave out --tools to have them inferred."
        yield (
            f"in the view {view}, {totals[view][UNDECLARED]:,} of {sum(part.traces_kept for part in counts[view]):,} "
            f"traces call tools that they do not declare, which teaches a model to invent tools. {remedy}"
        )
    sft, windows = totals.get("sft", Counter()), options.overflow == "window"
    masks = options.masks_more or options.transform
    if (masks or windows) and sft[WRITTEN] > _MULTIPLIED * sft[DISTINCT]:
        sentences = [
            f"the rows of sft hold {sft[WRITTEN] / sft[DISTINCT]:.1f} times the tokens of their conversations."
        ]
        if masks:
            sentences.append("After each masked reply, a new row repeats all that came before.")
        if windows:
            sentences.append("Windows overlap, and a higher --max-tokens makes fewer.")
        unit = "window" if windows else "conversation"
        sentences.append(f"--view sft-tokens needs only one row for each {unit}.")
        yield " ".join([*sentences, "So does --view chat, for a trainer that reads its column `trained`."])
