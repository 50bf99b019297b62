"""Make every requested view of one shard in a single pass over its messages."""

from collections.abc import Callable, Iterable, Mapping

from tracemill.options import Options
from tracemill.schema.columns import Row
from tracemill.shards import Shard
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.transforms.verdict import COUNTED_WITH_RIVAL, decode_verdicts
from tracemill.trees import trees
from tracemill.views import ideas, preference, rl, sft_tokens, text
from tracemill.views.case import TRACE_COLUMNS, Case, LeftOut, ShardFacts
from tracemill.views.counts import ViewCounts
from tracemill.views.output import ViewOutput

MAKERS: dict[str, Callable[[Case], Iterable[Row | LeftOut]]] = {
    "sft": text.sft,
    "chat": text.chat,
    "sft-tokens": sft_tokens.sft_tokens,
    "rl": rl.rl,
    "preference": preference.preference,
    "kto": text.kto,
    "prompts": text.prompts,
    "ideation": ideas.ideation,
    "skills": ideas.skills,
}


def shard_views(
    store: BlobStore, shard: Shard, plan: bytes, rival_shards: Mapping[int, Shard], options: Options
) -> tuple[dict[str, Blob], dict[str, ViewCounts]]:
    verdicts, facts = decode_verdicts(plan), ShardFacts(shard, options)
    facts.rivals = preference.load_rivals(verdicts, rival_shards)
    outputs = {view: ViewOutput(view, store, facts) for view in options.view_names}
    for tree, verdict in zip(trees(shard, TRACE_COLUMNS), verdicts, strict=True):
        case = Case(tree, verdict, facts)
        for (view, output), reason in zip(outputs.items(), verdict.reasons, strict=True):
            if reason is None:
                traces = 2 if view == "preference" and verdict.rival_row is not None else 1
                output.add_trace(verdict.split, MAKERS[view](case), _why_no_reply(case), traces)
            elif reason != COUNTED_WITH_RIVAL:
                output.leave_out(reason)
    files = {name: blob for output in outputs.values() for name, blob in output.finish().items()}
    return files, {view: output.counts for view, output in outputs.items()}


def _why_no_reply(case: Case) -> str:
    if case.ideas is not None and case.ideas.picked_replies is not None:
        return "--min-reward" if case.options.min_reward is not None else "--best-of-group"
    return "every reply was withdrawn"
