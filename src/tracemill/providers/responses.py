"""Reads the replies in any provider's response, and marks those that the response shows to be incomplete."""

from typing import Any

import msgspec
import numpy as np

from tracemill.model.arrays import named
from tracemill.model.fields import expect
from tracemill.model.incomplete import Gap, Incomplete, follows
from tracemill.model.jsontext import is_cut_off
from tracemill.model.message import MessageRow, last_reply
from tracemill.providers.anthropic import has_cleared_results, message_choices
from tracemill.providers.messages import to_reply
from tracemill.providers.openai import Choice, chat_choices, keep_logprobs, output_choices
from tracemill.providers.stop_reasons import hit_limit, note_stop_reason, why_unfinished

_CLEARED = follows(Gap.CLEARED)


class Reply(msgspec.Struct):
    """What the model produced in one choice of a response."""

    # One message, unless a server-side tool ran.
    rows: list[MessageRow]
    finish_reason: str | None
    prompt_ids: np.ndarray | None = None
    completion_ids: np.ndarray | None = None
    routing: np.ndarray | None = None

    @property
    def message(self) -> MessageRow:
        """The last row that the model wrote."""
        return last_reply(self.rows)


def has_reply(response: dict[str, Any]) -> bool:
    """Returns whether a body has a list where one of the providers puts its reply."""
    get = response.get
    return type(get("choices")) is list or type(get("output")) is list or type(get("content")) is list


def is_bare_message(logged: dict[str, Any]) -> bool:
    """Returns whether this is a message and not a whole response. Anthropic's response has a role too."""
    return "role" in logged and "stop_reason" not in logged


def choices_in(response: dict[str, Any]) -> list[Choice]:
    """Returns the choices of a response of Chat Completions, the Responses API or Anthropic's Messages."""
    if "choices" in response:
        return chat_choices(response)
    return output_choices(response) if "output" in response else message_choices(response)


def finish_reason_of(response: dict[str, Any]) -> Any:
    """Returns the stop reason of one of OpenAI's responses, even if a log has cut its messages out."""
    choices = expect(response.get("choices"), list, "`choices`")
    if choices:
        return choices[0].get("finish_reason")
    cause = expect(response.get("incomplete_details"), dict, "`incomplete_details`").get("reason")
    return cause or response.get("status")


def read_replies(response: dict[str, Any], output_tokens: int | None, max_tokens: Any = None) -> list[Reply]:
    """Returns a reply for each choice. `output_tokens` is the usage's count, and `max_tokens` the request's limit."""
    if "choices" not in response and "output" in response and response["output"] in (None, []):
        return []
    choices = choices_in(response)
    at_limit = len(choices) == 1 and type(max_tokens) is int and (output_tokens or 0) >= max_tokens > 0
    has_all_ids = ids_add_up(choices, output_tokens)
    replies = []
    for choice in choices:
        reply = _read_choice(choice, response, at_limit)
        replies.append(reply if has_all_ids and reply.completion_ids is not None else _set_ids_aside(reply))
    return replies


def read_reply(message: dict[str, Any], finish_reason: str | None) -> Reply:
    """Reads a reply of which a log kept only the message and the stop reason."""
    return _read_choice(Choice(message, finish_reason), {}, at_limit=False)


def ids_add_up(choices: list[Choice], output_tokens: int | None) -> bool:
    """Returns False if the usage shows that token ids are missing, as servers lose some in streamed tool calls."""
    counted = sum(len(choice.completion_ids) for choice in choices if choice.completion_ids is not None)
    return output_tokens in (None, counted)


def mark_reply(rows: list[MessageRow], reason: str | None) -> None:
    """Marks the rows of one reply as incomplete, if there is a reason."""
    if reason:
        last_reply(rows).incomplete = reason
    if reason == _CLEARED:
        rows[0].incomplete = reason


def _read_choice(choice: Choice, response: dict[str, Any], at_limit: bool) -> Reply:
    rows = to_reply(choice.message)
    last = last_reply(rows)
    if choice.logprobs is not None:
        keep_logprobs(last, choice.logprobs)
    last.sampling_mask = choice.sampling_mask

    if native := why_unfinished(choice.native_finish_reason):
        if native == Incomplete.AT_LIMIT:
            note_stop_reason(last, choice.native_finish_reason)
        elif native != Incomplete.UNKNOWN_STOP:
            last.incomplete = native
    # A Responses item only says that it is incomplete. The response says why.
    if "output" in response and last.incomplete == Incomplete.ABORTED and response.get("incomplete_details"):
        last.incomplete = None
    note_stop_reason(last, choice.finish_reason)
    if has_cleared_results(response):
        mark_reply(rows, _CLEARED)

    if _ends_in_cut_call(rows, at_limit or bool(hit_limit(choice.finish_reason))) or response.get("incomplete_content"):
        last.incomplete = last.incomplete or Incomplete.CUT_CALL
    elif at_limit and not choice.finish_reason:
        last.incomplete = last.incomplete or Incomplete.AT_LIMIT
    # Perplexity searches before it answers, and names only its sources.
    if response.get("citations") or response.get("search_results"):
        last.incomplete = follows(Gap.WITHHELD)
    return Reply(rows, choice.finish_reason, choice.prompt_ids, choice.completion_ids, choice.routing)


def _ends_in_cut_call(rows: list[MessageRow], at_limit: bool) -> bool:
    """Returns whether the last call was cut. Servers report `tool_calls` even where the limit ended the reply."""
    calls = rows[-1].tool_calls
    return calls is not None and (at_limit or is_cut_off(calls[-1].arguments))


def _set_ids_aside(reply: Reply) -> Reply:
    """Moves token ids that are not whole into `arrays`, where they are kept but not trained."""
    if reply.prompt_ids is None and reply.completion_ids is None:
        return reply
    logged = {"prompt_token_ids": reply.prompt_ids, "completion_token_ids": reply.completion_ids}
    arrays = [named(name, ids) for name, ids in logged.items() if ids is not None]
    reply.message.arrays = [*(reply.message.arrays or ()), *arrays]
    return Reply(reply.rows, reply.finish_reason, routing=reply.routing)
