"""The attributes in which GenAI, OpenLLMetry, OpenInference and Google's ADK log a model call."""

from collections.abc import Callable
from typing import Any

from tracemill.adapters.calls.call_log.frameworks import Body, decoded, request_of, response_of, system_text, tools_of
from tracemill.adapters.calls.call_log.span_calls import Bodies, Kind
from tracemill.adapters.calls.otel.containers import first
from tracemill.errors import BadRecord
from tracemill.providers.blocks import handling_of

Attributes = dict[str, Any]

_KINDS: dict[str, Kind] = {"execute_tool": "tool", "tool": "tool", "invoke_agent": "agent", "agent": "agent"}
_KINDS |= dict.fromkeys(("chat", "text_completion", "generate_content", "completion", "llm", "responses"), "model")
_KINDS |= dict.fromkeys(
    "chain workflow invoke_workflow task create_agent embedding embeddings retrieval retriever rerank reranker "
    "guardrail evaluator prompt".split(),
    "other",
)
_KIND_KEYS = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind")
_SETTINGS = ("system", "tools", "previous_response_id", "conversation", "max_tokens")
_HIDDEN = "__REDACTED__"
_DROPPED = "the span lacks some of its messages; raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
_USAGE = {
    "prompt_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "completion_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cache_read_input_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
}


def kind_of(attributes: Attributes) -> Kind:
    named = str(first(attributes, *_KIND_KEYS) or "").lower()
    if named in _KINDS:
        return _KINDS[named]
    if not named and "gen_ai.tool.name" in attributes:
        return "tool"
    # Instrumentations make up names for their operations.
    return "model" if has_messages(attributes) or "gen_ai.request.model" in attributes else "other"


def has_messages(attributes: Attributes) -> bool:
    return any(attributes.get(key) not in (None, "", "{}", _HIDDEN) for key in _VOCABULARIES)


def bodies_of(attributes: Attributes, dropped: bool) -> Bodies:
    """`dropped` says whether the SDK dropped attributes past its limit, which cuts a flattened list."""
    read = next(read for key, read in _VOCABULARIES.items() if attributes.get(key) not in (None, "", "{}", _HIDDEN))
    request, response = read(attributes, dropped)
    request["system"] = request.get("system") or _instructions(attributes, request)
    request["tools"] = request.get("tools") or tools_in(attributes)
    request["model"] = first(attributes, "gen_ai.request.model", "llm.model_name") or request.get("model")
    if response:
        usage = {name: count for name, keys in _USAGE.items() if (count := first(attributes, *keys)) is not None}
        response["usage"] = response.get("usage") or usage
        response["id"] = response.get("id") or attributes.get("gen_ai.response.id")
        response["model"] = response.get("model") or attributes.get("gen_ai.response.model")
        reasons = decoded(first(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason")) or []
        for choice, reason in zip(
            response.get("choices") or (), reasons if type(reasons) is list else [reasons], strict=False
        ):
            choice["finish_reason"] = choice.get("finish_reason") or reason
    return request, response


def tools_in(attributes: Attributes) -> list[Any]:
    pydantic = decoded(attributes.get("model_request_parameters")) or {}
    return tools_of(
        attributes.get("gen_ai.tool.definitions")
        or [*(pydantic.get("function_tools") or ()), *(pydantic.get("output_tools") or ())]
        or [each["tool"]["json_schema"] for each in _listed(attributes, "llm.tools")]
        or _listed(attributes, "llm.request.functions")
    )


def _instructions(attributes: Attributes, request: Body) -> Any:
    is_listed = any(message.get("role") in ("system", "developer") for message in request["messages"][:1])
    return None if is_listed else system_text(attributes.get("gen_ai.system_instructions"))


def _whole(prompt: str, reply: str) -> Callable[[Attributes, bool], Bodies]:
    def read(attributes: Attributes, dropped: bool) -> Bodies:
        return request_of(attributes[prompt]), response_of(attributes[reply]) if attributes.get(reply) else {}

    return read


def _openllmetry(attributes: Attributes, dropped: bool) -> Bodies:
    prompt, replies = _listed(attributes, "gen_ai.prompt", dropped), _listed(attributes, "gen_ai.completion")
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
    return request_of([{"role": "user"} | message for message in prompt]), response_of(replies) if replies else {}


def _openinference(attributes: Attributes, dropped: bool) -> Bodies:
    """The provider's own bodies, where they are logged, hold more than the listed messages."""
    sent, received = decoded(attributes.get("input.value")), decoded(attributes.get("output.value"))
    is_body = type(received) is dict and bool(received.keys() & {"choices", "output", "stop_reason", "candidates"})
    if type(sent) is dict and sent.keys() & {"messages", "input", "contents"} and is_body:
        return request_of(sent), response_of(received)
    prompt = [_inference_message(each["message"]) for each in _listed(attributes, "llm.input_messages", dropped)]
    replies = [_inference_message(each["message"]) for each in _listed(attributes, "llm.output_messages")]
    request, response = request_of(prompt or sent), response_of(replies) if replies else {}
    settings = decoded(attributes.get("llm.invocation_parameters"))
    for key in _SETTINGS if type(settings) is dict else ():
        is_listed = key == "system" and request["messages"][0].get("role") in ("system", "developer")
        if settings.get(key) and not request.get(key) and not is_listed:
            request[key] = tools_of(settings[key]) if key == "tools" else settings[key]
    # LangChain's stop reasons are only in its own output.
    if type(received) is dict and received.get("generations"):
        for choice, own in zip(response.get("choices", ()), received["generations"][0], strict=False):
            choice["finish_reason"] = (own.get("generation_info") or {}).get("finish_reason")
    return request, response


def _inference_message(logged: Body) -> Body:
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


def _listed(attributes: Attributes, name: str, dropped: bool = False) -> list[Any]:
    """The list that the keys `name.0.…`, `name.1.…` spell out."""
    tree: Body = {}
    for key, value in attributes.items():
        if key.startswith(f"{name}.") and key[len(name) + 1 : len(name) + 2].isdigit():
            *path, last = key[len(name) + 1 :].split(".")
            holder = tree
            for step in path:
                holder = holder.setdefault(step, {})
            holder[last] = value
    if dropped or (name.endswith(("prompt", "input_messages")) and any(str(n) not in tree for n in range(len(tree)))):
        raise BadRecord(_DROPPED)
    return _with_lists(tree) or []


def _with_lists(tree: Any) -> Any:
    if type(tree) is not dict:
        return tree
    if all(map(str.isdigit, tree)) and tree:
        return [_with_lists(tree[key]) for key in sorted(tree, key=int)]
    return {key: _with_lists(value) for key, value in tree.items()}


# By the key that shows which one a span uses.
_VOCABULARIES: dict[str, Callable[[Attributes, bool], Bodies]] = {
    "gen_ai.input.messages": _whole("gen_ai.input.messages", "gen_ai.output.messages"),
    **dict.fromkeys(("gen_ai.prompt.0.role", "gen_ai.prompt.0.content", "gen_ai.completion.0.role"), _openllmetry),
    **dict.fromkeys(("llm.input_messages.0.message.role", "llm.output_messages.0.message.role"), _openinference),
    "gcp.vertex.agent.llm_request": _whole("gcp.vertex.agent.llm_request", "gcp.vertex.agent.llm_response"),
}
