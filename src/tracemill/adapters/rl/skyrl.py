"""Reads SkyRL's evaluations: `dumped_evals/global_step_STEP_evals/SOURCE.jsonl`."""

import re
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.records import Record
from tracemill.adapters.rl.rollouts import (
    Place,
    Rollout,
    above,
    id_of,
    number_in,
    rollout_adapter,
    set_rendered,
    set_scores,
)
from tracemill.folder.schema.tables import Call, Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps_or_none
from tracemill.providers.stop_reasons import hit_limit
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing

_KEYS = frozenset(("input_prompt", "output_response", "score"))
# With `use_conversation_multi_turn=false`, what the environment answered stands inside the one reply.
_OBSERVATION = re.compile(r"(^|>)[ \t]*<(information|observation|tool_response)>|</tool>\s*(?!<\|)\S", re.MULTILINE)


def _is_record(row: dict[str, Any]) -> bool:
    return row.keys() >= _KEYS and not row.keys().isdisjoint(("env_class", "data_source"))


def _place(file: SourceFile) -> Place:
    run = above(file.folder, r"(dumped_evals/)?(global_step_\d+_evals|eval_only)")
    return Place(run, number_in(file.folder, "global_step_#_evals$"), "eval")


def _side_files(file: SourceFile, listing: Listing) -> list[SourceFile | None]:
    return [listing.find(file.folder, "aggregated_results.jsonl")]


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    score, stop = row["score"], row.get("stop_reason")
    trace = Trace(
        trace_id=id_of(record),
        stop_condition=stop,
        truncated=hit_limit(stop),
        extra=dumps_or_none(extra_fields(row, _KEYS | {"stop_reason"})),
    )
    # A list has one reward for each token of the response.
    set_scores(trace, {"score": sum(score) if type(score) is list else score}, "score")
    prompt = expect(row["input_prompt"], str, "`input_prompt`")
    response = expect(row["output_response"], str, "`output_response`")
    task = set_rendered(trace, prompt, response, answer=_ground_truth(row.get("env_extras")))
    if _OBSERVATION.search(response):
        trace.messages[-1].gap = Gap.OBSERVATIONS
    tokens = len(score) if type(score) is list else None
    trace.calls = [Call(node=len(trace.messages) - 1, output_tokens=tokens, finish_reason=stop)]
    yield Rollout(trace, task)


def _ground_truth(extras: Any) -> Any:
    if type(extras) is not dict:
        return None
    spec = extras.get("reward_spec") or extras.get("reward_model")
    return spec.get("ground_truth") if type(spec) is dict else None


ADAPTER = rollout_adapter("skyrl", {"output_response"}, _place, _rollouts, is_record=_is_record, side_files=_side_files)
