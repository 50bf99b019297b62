"""Reads NeMo Gym's rollouts: on each line, a Responses request and a response whose `output` is the whole episode."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any

from tracemill.adapters.metadata import opening_task
from tracemill.adapters.records import Record
from tracemill.adapters.rl.rollouts import Place, Rollout, id_of, rollout_adapter, set_scores
from tracemill.adapters.tree import Tree, identity
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.arrays import FLOAT32, INT32, vector
from tracemill.model.fields import expect, extra_fields
from tracemill.model.jsontext import dumps_or_none
from tracemill.model.token_arrays import routing_array
from tracemill.providers.blocks import handling_of
from tracemill.providers.messages import is_reply_item, output_to_reply, to_conversation
from tracemill.providers.openai import incomplete_cause, output_finish_reason
from tracemill.providers.stop_reasons import hit_limit
from tracemill.providers.tools import tools_text
from tracemill.providers.usage import read_usage
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import TokenArrayDecoder

_KEYS = frozenset(("responses_create_params", "response"))
_ARRAYS = {"prompt_token_ids": INT32, "generation_token_ids": INT32, "generation_log_probs": FLOAT32}
_TOKEN_KEYS = frozenset((*_ARRAYS, "routed_experts"))
_ANSWER_KEYS = ("expected_answer", "answer", "ground_truth")


def _items(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the objects of a row that may hold token arrays."""
    output = row["response"].get("output") if type(row.get("response")) is dict else None
    return [item for item in output if type(item) is dict] if type(output) is list else []


def _side_files(file: SourceFile, listing: Listing) -> list[SourceFile | None]:
    stem = file.name.removesuffix(".jsonl")
    return [listing.find(file.folder, f"{stem}_{kind}.jsonl") for kind in ("failures", "materialized_inputs")]


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    request = expect(row["responses_create_params"], dict, "`responses_create_params`")
    response = expect(row["response"], dict, "`response`")
    cause = incomplete_cause(response)
    trace = Trace(
        trace_id=id_of(record),
        agent=expect(row.get("agent_ref"), dict, "`agent_ref`").get("name"),
        model=response.get("model") or request.get("model"),
        ok=not response.get("error"),
        stop_condition=cause,
        truncated=bool(hit_limit(cause)),
        temperature=request.get("temperature"),
        tools=tools_text(request.get("tools")),
        extra=dumps_or_none(extra_fields(row, _KEYS | {"reward"})),
    )
    set_scores(trace, {"reward": row.get("reward")}, "reward")
    settings = row.get("instance_config")
    if row.get("mask_sample") or (type(settings) is dict and settings.get("mask_sample")):
        trace.dropped = "mask_sample is set"
    tree = Tree()
    tree.add(_prompt(request))
    trace.calls = _add_output(tree, _episode_items(expect(response["output"], list, "`output`"), request["input"]))
    if trace.calls:
        trace.calls[-1].finish_reason = output_finish_reason(response)
    if response.get("usage") and all(call.output_tokens is None for call in trace.calls):
        trace.calls.append(read_usage(response))
    trace.messages = tree.finish()
    answer = next(({"answer": row[key]} for key in _ANSWER_KEYS if row.get(key) is not None), {})
    yield Rollout(trace, opening_task(trace.messages, answer), row.get("_ng_task_index"))


def _prompt(request: dict[str, Any]) -> list[Message]:
    """Returns the messages that the episode started from."""
    system = [Message(role="system", content=request["instructions"])] if request.get("instructions") else []
    sent = request["input"]
    if type(sent) is str:
        return [*system, Message(role="user", content=sent)]
    return system + to_conversation([extra_fields(item, _TOKEN_KEYS) for item in expect(sent, list, "`input`")])


def _episode_items(output: list[Any], sent: Any) -> list[dict[str, Any]]:
    """Returns the items that follow the request's. Some agents list the whole conversation after each step."""
    if output and all(type(step) is list for step in output):
        if any(later[: len(step)] != step for step, later in pairwise(output)):
            raise BadRecord("`output` lists the conversation after each step, but a step rewrites the one before")
        output = output[-1]
        opening = [{"role": "user", "content": sent}] if type(sent) is str else sent
        if list(map(_said, output[: len(opening)])) == list(map(_said, opening)):
            output = output[len(opening) :]
    return [expect(item, dict, "an item of `output`") for item in output if item is not None]


def _said(item: dict[str, Any]) -> list[Hashable]:
    return list(map(identity, to_conversation([extra_fields(item, _TOKEN_KEYS)])))


def _add_output(tree: Tree, items: list[dict[str, Any]]) -> list[Call]:
    """Adds the replies and results of a whole episode, and returns a call for each reply."""
    calls = []
    for is_reply, run in groupby(items, lambda item: is_reply_item(item) or item.get("role") == "assistant"):
        if is_reply:
            calls += [_add_reply(tree, reply) for reply in _replies_in(run)]
        else:
            tree.add(message for item in run for message in to_conversation([item]))
    return calls


def _replies_in(run: Iterable[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Splits items that the model wrote in a row into its replies. As a rule, the last item of each has the tokens."""
    replies: list[list[dict[str, Any]]] = [[]]
    for item in run:
        if replies[-1] and _has_tokens(replies[-1][-1]):
            replies.append([])
        replies[-1].append(item)
    # Some servers put them on the message, ahead of its calls.
    if replies[1:] and all(handling_of(item) == "call" and not _has_tokens(item) for item in replies[-1]):
        replies[-2:] = [replies[-2] + replies[-1]]
    return replies


def _has_tokens(item: dict[str, Any]) -> bool:
    """Checks for sampled token ids. A server that has none to give may write empty lists."""
    ids = vector(item.get("generation_token_ids"), INT32, "generation_token_ids")
    return ids is not None and len(ids) > 0


def _add_reply(tree: Tree, items: list[dict[str, Any]]) -> Call:
    """Adds the items of one model call, and returns that call."""
    # Gym leaves out the type of a plain message.
    rows = output_to_reply([{"type": "message"} | extra_fields(item, _TOKEN_KEYS) for item in items])
    holder = next(filter(_has_tokens, items), {})
    prompt_ids, token_ids, logprobs = (vector(holder.get(name), dtype, name) for name, dtype in _ARRAYS.items())
    if logprobs is not None and token_ids is not None and len(logprobs) != len(token_ids):
        raise BadRecord(f"an item has {len(token_ids)} `generation_token_ids` but {len(logprobs)} logprobs")
    if token_ids is not None:
        # For a model that it serves itself, Gym puts the whole reasoning under `summary`.
        for row in rows:
            row.summarised = None
    tree.reply(rows, prompt_ids, token_ids)
    node = tree.reply_start
    tree.messages[node].logprobs = logprobs
    if routed := (holder or items[-1]).get("routed_experts"):
        tree.keep_routing(routing_array(routed), start=0)
    lengths = [None if ids is None else len(ids) for ids in (prompt_ids, token_ids)]
    return Call(node=node, input_tokens=lengths[0], output_tokens=lengths[1])


ADAPTER = rollout_adapter(
    "nemo-gym",
    {"responses_create_params"},
    lambda file: Place(file.path),
    _rollouts,
    is_record=lambda row: row.keys() >= _KEYS,
    decode_lines=TokenArrayDecoder(_ARRAYS, _items).decode,
    side_files=_side_files,
)
