"""Measures the check against the provider's token counts on any logs: python scripts/measure_witness.py LOGS...

It prints how near the counts come to their limits. Then it takes parts out of each call, as a faulty logger would, and
prints how many of those losses the check finds.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from statistics import median
from unittest.mock import patch

from msgspec.structs import replace

import tracemill
from tracemill.adapters import Call, Message, Trace, chain, checker
from tracemill.adapters.witness import gaps_by_token_counts, readings
from tracemill.model.incomplete import Gap

Loss = Callable[[list[Message]], list[Message]]

LOSSES: dict[str, Loss] = {
    "all but the last turn of the prompt": lambda path: path[-2:],
    "the system prompt": lambda path: [turn for turn in path if turn.role != "system"],
    "the text of each tool result": lambda path: [
        replace(turn, content="") if turn.role == "tool" else turn for turn in path
    ],
}


def witnessed_traces(sources: list[str]) -> list[Trace]:
    """Returns the traces that a build of these logs holds against their counts."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        patch.object(checker, "gaps_by_token_counts", wraps=gaps_by_token_counts) as witness,
    ):
        tracemill.build(sources, f"{folder}/out", views=["none"], workers=1)
    return [call.args[0] for call in witness.call_args_list]


def counted_paths(trace: Trace) -> Iterator[tuple[Call, list[Message]]]:
    """Yields each call that has a count, with its prompt and its reply."""
    for call in trace.calls:
        path, node = [], call.node
        while node is not None:
            path.append(trace.messages[node])
            node = path[-1].parent
        if path and call.input_tokens:
            yield call, path[::-1]


def is_found(trace: Trace, call: Call, path: list[Message], kept: list[Message]) -> bool:
    """Returns whether the check objects to a call that is logged alone, with only the turns `kept`."""
    messages = chain([replace(turn, parent=None, tools=None) for turn in kept])
    calls = [replace(call, node=len(messages) - 1)]
    for turn in messages[:-1]:
        turn.sampled = False
    return bool(
        gaps_by_token_counts(replace(trace, messages=messages, calls=calls, tools=path[0].tools or trace.tools))
    )


def main(sources: list[str]) -> None:
    traces = witnessed_traces(sources)
    for name, gap in (("prompts", Gap.UNCOUNTED_PROMPT), ("replies", Gap.UNCOUNTED_REPLY)):
        found = [each for trace in traces for each in readings(trace) if each.gap is gap]
        if shares := [each.counted / each.most for each in found if each.counted / each.most]:
            over = sum(share > 1 for share in shares)
            print(f"{name}: {len(found)} counts, {len(shares)} with a limit, {over} over it")
            print(f"  share of the limit: median {median(shares):.0%}, highest {max(shares):.0%}")
    calls = [(trace, *each) for trace in traces for each in counted_paths(trace)]
    for name, lose in LOSSES.items():
        results = [is_found(trace, call, path, kept) for trace, call, path in calls if (kept := lose(path)) != path]
        print(f"without {name}: found in {sum(results)} of {len(results)} calls")


if __name__ == "__main__":
    main(sys.argv[1:])
