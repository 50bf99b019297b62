"""Reads a model call from a span's attributes.

The vocabularies are those of GenAI, OpenLLMetry, OpenInference, Google's ADK, the Vercel AI SDK and MLflow.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tracemill.adapters.calls.span_bodies import Bodies
from tracemill.errors import BadRecord
from tracemill.model.fields import expect
from tracemill.model.incomplete import Gap
from tracemill.providers.blocks import handling_of
from tracemill.providers.frameworks import (
    Body,
    are_provider_bodies,
    count_tool_turns,
    decoded,
    fill_finish_reasons,
    is_broken_off,
    opens_with_system,
    replies_in,
    request_of,
    response_of,
    tools_of,
)

_STOP_KEYS = (
    "gen_ai.response.finish_reasons",
    "llm.finish_reason",
    "anthropic.message.stop_reason",
    "ai.response.finishReason",
    "ai.finishReason",
)
# Shows that a logged input or output may hold a tool call or a result.
_TOOL_TURN = re.compile(r"tool_?(call|use|result)|function_?call", re.IGNORECASE)
_SETTINGS = ("system", "tools", "previous_response_id", "conversation", "max_tokens")
# What reading a value of an unknown shape may raise.
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
_OUTPUT = "gen_ai.output.messages"
_NO_REASON = '"finish_reason": ""'
# The tools of an MCP server have no name.
_SERVER_TOOLS = [{"name": name} for name in ("web_search", "web_fetch", "code_execution", None)]
_HIDDEN = "__REDACTED__"
_NO_MESSAGES = (None, "", "{}", _HIDDEN)
_LACKS_MESSAGES = "the span lacks some of its messages; raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
_REASONING_TOKENS = (
    "gen_ai.usage.reasoning.output_tokens",
    "gen_ai.usage.reasoning_tokens",
    "llm.token_count.completion_details.reasoning",
    "ai.usage.reasoningTokens",
)
_USAGE = {
    "prompt_tokens": (
        "gen_ai.usage.input_tokens",
        "gen_ai.usage.prompt_tokens",
        "llm.token_count.prompt",
        "ai.usage.inputTokens",
        "ai.usage.promptTokens",
        "mlflow.chat.tokenUsage.input_tokens",
    ),
    "completion_tokens": (
        "gen_ai.usage.output_tokens",
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
        "ai.usage.outputTokens",
        "ai.usage.completionTokens",
        "mlflow.chat.tokenUsage.output_tokens",
    ),
    "cache_read_input_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
        "ai.usage.cachedInputTokens",
    ),
}

Logged = dict[str, Any]


def first_filled(holder: Logged, *keys: str) -> Any:
    """Returns the value of the first of these keys that is neither null nor empty text."""
    for key in keys:
        if key in holder and (value := holder[key]) is not None and value != "":
            return value
    return None


def has_messages(attributes: Logged) -> bool:
    """Checks whether a span logs the messages of a call, in any vocabulary."""
    return _vocabulary_of(attributes) is not None


def _vocabulary_of(attributes: Logged) -> Callable[[Logged, bool], Bodies] | None:
    """Returns the reader of the vocabulary in which a span logs messages, or None if it logs none."""
    for key, read in _VOCABULARIES.items():
        if key in attributes and attributes[key] not in _NO_MESSAGES:
            return read
    return None


def bodies_of(attributes: Logged, dropped: bool) -> Bodies:
    """Returns the request and the response of a span that has messages.

    `dropped` says whether the SDK dropped attributes past its limit, which cuts a flattened list.
    """
    read = _vocabulary_of(attributes)
    assert read is not None
    bodies = read(attributes, dropped)
    request, response = bodies.request, bodies.response
    request["tools"] = request.get("tools") or tools_in(attributes)
    model = first_filled(attributes, "gen_ai.request.model", "llm.model_name", "ai.model.id")
    request["model"] = model or request.get("model")
    if response:
        usage = {name: count for name, keys in _USAGE.items() if (count := first_filled(attributes, *keys)) is not None}
        if (reasoning := first_filled(attributes, *_REASONING_TOKENS)) is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        response["usage"] = response.get("usage") or usage
        response["id"] = response.get("id") or first_filled(attributes, "gen_ai.response.id", "ai.response.id")
        response["model"] = response.get("model") or attributes.get("gen_ai.response.model")
    bodies.instructions = attributes.get("gen_ai.system_instructions")
    bodies.stop_reasons = stop_reasons_in(attributes)
    bodies.needs_stop_reason |= _logs_end_of_stream(attributes)
    bodies.ends_in_counts = _is_pydantic_ai_stream(attributes)
    if attributes.get("anthropic.content.truncated") in (True, "true"):
        bodies.gap = Gap.SHORTENED
    elif _drops_server_calls(attributes, request["tools"]):
        bodies.gap = Gap.DROPPED_CALLS
    return bodies


def _drops_server_calls(attributes: Logged, tools: list[Any]) -> bool:
    """Checks for OpenLLMetry's span of a call that offered one of Anthropic's server tools.

    It logs such a tool by its name alone, and a reply without that tool's calls and results.
    """
    return attributes.get("gen_ai.provider.name") == "anthropic" and any(tool in _SERVER_TOOLS for tool in tools)


def stop_reasons_in(attributes: Logged) -> list[list[Any]]:
    """Returns the stop reasons under each attribute that gives some. A span may have several, which can differ."""
    logged = (decoded(attributes[key]) for key in _STOP_KEYS if attributes.get(key))
    return [reasons if type(reasons) is list else [reasons] for reasons in logged]


def _logs_end_of_stream(attributes: Logged) -> bool:
    """Checks whether a span is of a stream, and its writer logs a stop reason for every stream that ends."""
    # OpenLLMetry's instrumentor of LangChain gives none for some whole replies.
    if "traceloop.association.properties.ls_provider" in attributes:
        return False
    if attributes.get("gen_ai.is_streaming") is True or _is_pydantic_ai_stream(attributes):
        return True
    # Its instrumentor of Anthropic does not mark streams, but only a broken one has an empty reason.
    if attributes.get("gen_ai.provider.name") == "anthropic" and _NO_REASON in str(attributes.get(_OUTPUT)):
        return True
    return attributes.get("gen_ai.request.stream") is True and any(key.startswith("anthropic.") for key in attributes)


def _is_pydantic_ai_stream(attributes: Logged) -> bool:
    return "gen_ai.response.time_to_first_chunk" in attributes and "model_request_parameters" in attributes


def tools_in(attributes: Logged) -> list[Any]:
    """Returns the tool definitions that a span's attributes hold, in any vocabulary."""
    pydantic = decoded(attributes.get("model_request_parameters")) or {}
    return tools_of(
        attributes.get("gen_ai.tool.definitions")
        or first_filled(attributes, "ai.prompt.tools", "mlflow.chat.tools")
        or [*(pydantic.get("function_tools") or ()), *(pydantic.get("output_tools") or ())]
        or [each["tool"]["json_schema"] for each in _flattened_list(attributes, "llm.tools")]
        or _flattened_list(attributes, "llm.request.functions")
    )


def _reader_of_json(prompt: str, reply: str) -> Callable[[Logged, bool], Bodies]:
    """Returns the reader of a vocabulary that keeps the whole prompt and the whole reply in an attribute each."""

    def read(attributes: Logged, dropped: bool) -> Bodies:
        return _read_pair(decoded(attributes[prompt]), attributes.get(reply))

    return read


def _read_pair(sent: Any, logged_output: Any) -> Bodies:
    """Reads a call's whole input and whole output."""
    received = decoded(logged_output)
    response = {} if logged_output in (None, "", "null") else response_of(received)
    is_broken = are_provider_bodies(sent, received) and is_broken_off(sent, received)
    return Bodies(request_of(sent), response, needs_stop_reason=is_broken)


def _read_ai_sdk(attributes: Logged, dropped: bool) -> Bodies:
    """Reads the Vercel AI SDK's own attributes, in which a reply's reasoning, text and calls lie apart."""

    def output(name: str) -> Any:
        return first_filled(attributes, f"ai.response.{name}", f"ai.result.{name}")

    texts = {"reasoning": output("reasoning"), "text": output("text") or output("object")}
    parts = [{"type": kind, "text": text} for kind, text in texts.items() if text]
    parts += expect(decoded(output("toolCalls")), list, "`ai.response.toolCalls`")
    response = response_of({"role": "assistant", "content": parts}) if parts else {}
    # Its stop reason for a stream that broke is `unknown`.
    is_stream = str(attributes.get("ai.operationId")).endswith("doStream")
    return Bodies(request_of(attributes["ai.prompt.messages"]), response, needs_stop_reason=is_stream)


def _read_openllmetry(attributes: Logged, dropped: bool) -> Bodies:
    """Reads the messages under `gen_ai.prompt.N` and `gen_ai.completion.N`."""
    prompt, replies = (
        _flattened_list(attributes, "gen_ai.prompt", dropped),
        _flattened_list(attributes, "gen_ai.completion"),
    )
    for message in (*prompt, *replies):
        # A list of blocks is logged as its JSON text, and no text as "null".
        blocks = decoded(content := message.get("content"))
        if type(blocks) is list and blocks and all(type(block) is dict and handling_of(block) for block in blocks):
            message["content"] = blocks
        elif content in ("null", "None") and message.get("tool_calls"):
            message["content"] = None
    for reply in replies:
        if reply.setdefault("role", "assistant") == "thinking":
            reply |= {"role": "assistant", "content": [{"type": "thinking", "text": reply["content"]}]}
    request = request_of([{"role": "user"} | message for message in prompt])
    return Bodies(request, response_of(replies) if replies else {})


def _read_openinference(attributes: Logged, dropped: bool) -> Bodies:
    """Reads the provider's own bodies if they are logged, and else the listed messages, which hold less."""
    sent, received = decoded(attributes.get("input.value")), decoded(attributes.get("output.value"))
    if are_provider_bodies(sent, received):
        return _read_pair(sent, received)
    # For the Agents SDK, the first place is kept for the instructions even where there are none.
    has_none = type(received) is dict and received.get("object") == "response" and not received.get("instructions")
    listed = _flattened_list(attributes, "llm.input_messages", dropped, may_lack_first=has_none)
    prompt = [_openinference_message(each["message"]) for each in listed]
    replies = [_openinference_message(each["message"]) for each in _flattened_list(attributes, "llm.output_messages")]
    request, response = request_of(prompt or sent), response_of(replies) if replies else {}
    # The listed messages can lack calls and results that the framework's own input and output have.
    if _TOOL_TURN.search(str(attributes.get("input.value"))):
        with suppress(*_UNREADABLE):
            request = _fuller_request(request, request_of(sent))
    if _TOOL_TURN.search(str(attributes.get("output.value"))):
        with suppress(*_UNREADABLE):
            own = response_of(received)
            response = own if count_tool_turns(replies_in(own)) > count_tool_turns(replies_in(response)) else response
    settings = decoded(attributes.get("llm.invocation_parameters"))
    for key in _SETTINGS if type(settings) is dict else ():
        is_listed = key == "system" and opens_with_system(request)
        if settings.get(key) and not request.get(key) and not is_listed:
            request[key] = tools_of(settings[key]) if key == "tools" else settings[key]
    # LangChain's stop reasons are only in its own output.
    if type(received) is dict and received.get("generations"):
        reasons = ((each.get("generation_info") or {}).get("finish_reason") for each in received["generations"][0])
        fill_finish_reasons(response, reasons, overwrite=True)
    return Bodies(request, response)


def _fuller_request(listed: Body, own: Body) -> Body:
    """Returns the framework's own request if it has more calls and results than the listed one, and else that."""
    if count_tool_turns(own["messages"]) <= count_tool_turns(listed["messages"]):
        return listed
    if opens_with_system(listed) and not opens_with_system(own) and not own["system"]:
        own["messages"].insert(0, listed["messages"][0])
    return own


def _openinference_message(logged: Body) -> Body:
    """Returns one of OpenInference's listed messages without the wrappers around its parts and calls."""
    parts = []
    for part in (each["message_content"] for each in logged.pop("contents", ())):
        url = part.get("image", {}).get("image", {}).get("url")
        parts.append({"type": "image_url", "image_url": url} if url else {"type": "text"} | part)
    if _HIDDEN in (logged.get("content"), *(part.get("text") or part.get("image_url") for part in parts)):
        raise BadRecord("the tracing tool was set to hide the text of messages")
    calls = [each["tool_call"] for each in logged.pop("tool_calls", ())]
    if name := logged.pop("function_call_name", None):
        calls.append({"name": name, "arguments": logged.pop("function_call_arguments_json", None)})
    return {"role": "assistant"} | logged | {"content": parts or logged.get("content"), "tool_calls": calls}


def _flattened_list(attributes: Logged, name: str, dropped: bool = False, may_lack_first: bool = False) -> list[Any]:
    """Returns the list that the keys `name.0.…`, `name.1.…` spell out. Refuses a prompt that has holes."""
    prefix = f"{name}."
    tree: Body = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and key[len(prefix) :][:1].isdigit():
            *path, last = key.removeprefix(prefix).split(".")
            holder = tree
            for step in path:
                holder = holder.setdefault(step, {})
            holder[last] = value
    is_prompt = name.endswith(("prompt", "input_messages"))
    first = int(may_lack_first and "0" not in tree)
    if dropped or (is_prompt and any(str(first + at) not in tree for at in range(len(tree)))):
        raise BadRecord(_LACKS_MESSAGES)
    return _with_lists(tree) or []


def _with_lists(tree: Any) -> Any:
    """Returns a nested object in which each object whose keys are all numbers has become a list."""
    if type(tree) is not dict:
        return tree
    if all(map(str.isdigit, tree)) and tree:
        return [_with_lists(tree[key]) for key in sorted(tree, key=int)]
    return {key: _with_lists(value) for key, value in tree.items()}


# The reader of each vocabulary, by a key which shows that a span uses it.
_VOCABULARIES: dict[str, Callable[[Logged, bool], Bodies]] = {
    "gen_ai.input.messages": _reader_of_json("gen_ai.input.messages", _OUTPUT),
    **dict.fromkeys(("gen_ai.prompt.0.role", "gen_ai.prompt.0.content", "gen_ai.completion.0.role"), _read_openllmetry),
    **dict.fromkeys(("llm.input_messages.0.message.role", "llm.output_messages.0.message.role"), _read_openinference),
    "gcp.vertex.agent.llm_request": _reader_of_json("gcp.vertex.agent.llm_request", "gcp.vertex.agent.llm_response"),
    "ai.prompt.messages": _read_ai_sdk,
    "mlflow.spanInputs": _reader_of_json("mlflow.spanInputs", "mlflow.spanOutputs"),
}
