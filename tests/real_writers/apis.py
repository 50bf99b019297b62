"""Four providers' APIs: how each holds a request, and how it gives a reply, whole or as a stream."""

import json
from dataclasses import dataclass

from real_writers.scenarios import Ending, Reply
from real_writers.turns import PRODUCT, from_anthropic, from_chat, from_gemini, from_responses, with_content

CREATED = 1_790_000_000
SEARCH = {"query": "ferry times"}
SUM = {"code": "print(6 * 7)"}


@dataclass
class Answer:
    """A scripted reply with all that a response needs."""

    id: str
    model: str
    reply: Reply
    calls: list  # The id, name and arguments of each.
    input_tokens: int
    output_tokens: int

    def stop_reason(self, *, done, called, refused, at_limit):
        reasons = {Ending.REFUSED: refused, Ending.AT_LIMIT: at_limit}
        return reasons.get(self.reply.ending, called if self.calls else done)


def halves(text):
    """Returns a text as the two pieces in which it is streamed, or none if it is empty."""
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def system_turns(content):
    return [with_content("system", content)] if content else []


class Chat:
    last_line = "data: [DONE]\n\n"

    def prompt(self, request):
        return from_chat(request["messages"])

    def tools(self, request):
        return {tool["function"]["name"]: tool["function"].get("parameters") for tool in request.get("tools") or []}

    def reply(self, body):
        return from_chat([body["choices"][0]["message"]])

    def body(self, answer):
        message = {"role": "assistant", "content": answer.reply.text or None}
        if answer.reply.reasoning:
            message["reasoning_content"] = answer.reply.reasoning
        if answer.calls:
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
                for call_id, name, arguments in answer.calls
            ]
        reason = answer.stop_reason(done="stop", called="tool_calls", refused="content_filter", at_limit="length")
        return {
            "id": f"chatcmpl-{answer.id}",
            "object": "chat.completion",
            "created": CREATED,
            "model": answer.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": answer.input_tokens,
                "completion_tokens": answer.output_tokens,
                "total_tokens": answer.input_tokens + answer.output_tokens,
            },
        }

    def events(self, body):
        def chunk(delta, reason=None):
            return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        head = {**body, "object": "chat.completion.chunk", "usage": None}
        message = body["choices"][0]["message"]
        yield chunk({"role": "assistant", "content": ""})
        for key in ("reasoning_content", "content"):
            for piece in halves(message.get(key)):
                yield chunk({key: piece})
        for index, call in enumerate(message.get("tool_calls", [])):
            yield chunk({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
            for piece in halves(call["function"]["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, body["choices"][0]["finish_reason"])
        yield {**head, "choices": [], "usage": body["usage"]}


class Responses:
    last_line = ""

    def prompt(self, request):
        items = request["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        return system_turns(request.get("instructions")) + from_responses(items)

    def tools(self, request):
        return {tool["name"]: tool["parameters"] for tool in request.get("tools") or [] if tool["type"] == "function"}

    def reply(self, body):
        return from_responses(body["output"])

    def body(self, answer):
        reason = answer.stop_reason(done=None, called=None, refused="content_filter", at_limit="max_output_tokens")
        status = "incomplete" if reason else "completed"
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": CREATED,
            "model": answer.model,
            "status": status,
            "error": None,
            "incomplete_details": reason and {"reason": reason},
            "output": list(self.items(answer, status)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": answer.input_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": answer.output_tokens,
                "output_tokens_details": {"reasoning_tokens": len(answer.reply.reasoning) // 4},
                "total_tokens": answer.input_tokens + answer.output_tokens,
            },
        }

    def items(self, answer, status):
        reply = answer.reply
        if reply.reasoning:
            summary = [{"type": "summary_text", "text": reply.reasoning}]
            yield {"type": "reasoning", "id": f"rs_{answer.id}", "summary": summary, "encrypted_content": "c2VhbGVk"}
        if reply.server_tool == "code":
            call = {"server_label": "sums", "name": "python", "arguments": json.dumps(SUM), "output": PRODUCT}
            yield {"type": "mcp_call", "id": f"mcp_{answer.id}", "status": "completed", **call}
        if reply.server_tool == "search":
            action = {"type": "search", **SEARCH}
            yield {"type": "web_search_call", "id": f"ws_{answer.id}", "status": "completed", "action": action}
        if reply.text:
            parts = [{"type": "output_text", "text": reply.text, "annotations": []}]
            yield {"type": "message", "id": f"msg_{answer.id}", "status": status, "role": "assistant", "content": parts}
        for call_id, name, arguments in answer.calls:
            call = {"call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
            yield {"type": "function_call", "id": f"fc_{call_id}", "status": "completed", **call}

    def events(self, body):
        begun = {**body, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(body["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            events += [(kind, {**place, **fields}) for kind, fields in self.item_events(item)]
        events.append((body["status"], {"response": body}))
        for number, (kind, fields) in enumerate(events):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}

    def item_events(self, item):
        match item["type"]:
            case "message":
                part, place = item["content"][0], {"content_index": 0, "logprobs": []}
                yield "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
                yield "content_part.added", {**place, "part": {**part, "text": ""}}
                for piece in halves(part["text"]):
                    yield "output_text.delta", {**place, "delta": piece}
                yield "output_text.done", {**place, "text": part["text"]}
                yield "content_part.done", {**place, "part": part}
            case "reasoning":
                part, place = item["summary"][0], {"summary_index": 0}
                yield "output_item.added", {"item": {**item, "summary": []}}
                yield "reasoning_summary_part.added", {**place, "part": {**part, "text": ""}}
                yield "reasoning_summary_text.delta", {**place, "delta": part["text"]}
                yield "reasoning_summary_text.done", {**place, "text": part["text"]}
                yield "reasoning_summary_part.done", {**place, "part": part}
            case "function_call":
                yield "output_item.added", {"item": {**item, "status": "in_progress", "arguments": ""}}
                for piece in halves(item["arguments"]):
                    yield "function_call_arguments.delta", {"delta": piece}
                yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
            case "mcp_call":
                begun = {**item, "status": "in_progress", "arguments": "", "output": None}
                yield "output_item.added", {"item": begun}
                yield "mcp_call_arguments.delta", {"delta": item["arguments"]}
                yield "mcp_call_arguments.done", {"arguments": item["arguments"]}
            case _:
                yield "output_item.added", {"item": {**item, "status": "in_progress"}}
        yield "output_item.done", {"item": item}


class Anthropic:
    last_line = ""

    def prompt(self, request):
        return system_turns(request.get("system")) + from_anthropic(request["messages"])

    def tools(self, request):
        return {tool["name"]: tool["input_schema"] for tool in request.get("tools") or [] if "input_schema" in tool}

    def reply(self, body):
        return from_anthropic([body])

    def body(self, answer):
        reason = answer.stop_reason(done="end_turn", called="tool_use", refused="refusal", at_limit="max_tokens")
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": list(self.blocks(answer)),
            "stop_reason": reason,
            "stop_sequence": None,
            "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
        }

    def blocks(self, answer):
        reply, own_id = answer.reply, f"srvtoolu_{answer.id}"
        if reply.reasoning:
            yield {"type": "thinking", "thinking": reply.reasoning, "signature": "c2lnbmVk"}
        if reply.server_tool == "code":
            output = [{"type": "text", "text": PRODUCT}]
            yield {"type": "mcp_tool_use", "id": own_id, "server_name": "sums", "name": "python", "input": SUM}
            yield {"type": "mcp_tool_result", "tool_use_id": own_id, "is_error": False, "content": output}
        if reply.server_tool == "search":
            page = {"title": "Ferries", "url": "https://example.com/ferries", "encrypted_content": "c2VhbGVk"}
            pages = [{"type": "web_search_result", **page}]
            yield {"type": "server_tool_use", "id": own_id, "name": "web_search", "input": SEARCH}
            yield {"type": "web_search_tool_result", "tool_use_id": own_id, "content": pages}
        if reply.text:
            yield {"type": "text", "text": reply.text}
        for call_id, name, arguments in answer.calls:
            yield {"type": "tool_use", "id": call_id, "name": name, "input": arguments}

    def events(self, body):
        begun = {**body, "content": [], "stop_reason": None, "usage": {**body["usage"], "output_tokens": 1}}
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(body["content"]):
            empty, deltas = self.pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": body["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": body["usage"]["output_tokens"]}}
        yield {"type": "message_stop"}

    def pieces(self, block):
        """Returns the fields that a streamed block starts without, and the deltas that fill them."""
        match block:
            case {"text": text}:
                return {"text": ""}, [{"type": "text_delta", "text": piece} for piece in halves(text)]
            case {"thinking": text, "signature": signature}:
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in halves(text)]
                return {"thinking": "", "signature": ""}, [*deltas, {"type": "signature_delta", "signature": signature}]
            case {"input": arguments}:
                pieces = halves(json.dumps(arguments))
                return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        return {}, []


class Gemini:
    last_line = ""

    def prompt(self, request):
        system = request.get("systemInstruction", {"parts": []})
        return from_gemini([{**system, "role": "system"}, *request["contents"]])

    def tools(self, request):
        functions = [each for tool in request.get("tools") or [] for each in tool.get("functionDeclarations", [])]
        return {function["name"]: function.get("parametersJsonSchema") for function in functions}

    def reply(self, body):
        return from_gemini([body["candidates"][0]["content"]])

    def body(self, answer):
        reply = answer.reply
        parts = [{"text": reply.reasoning, "thought": True}] if reply.reasoning else []
        parts += [{"text": reply.text}] if reply.text else []
        parts += [{"functionCall": {"id": call_id, "name": name, "args": args}} for call_id, name, args in answer.calls]
        reason = answer.stop_reason(done="STOP", called="STOP", refused="SAFETY", at_limit="MAX_TOKENS")
        return {
            "responseId": answer.id,
            "modelVersion": answer.model,
            "candidates": [{"index": 0, "content": {"role": "model", "parts": parts}, "finishReason": reason}],
            "usageMetadata": {
                "promptTokenCount": answer.input_tokens,
                "candidatesTokenCount": answer.output_tokens,
                "totalTokenCount": answer.input_tokens + answer.output_tokens,
            },
        }

    def events(self, body):
        candidate = body["candidates"][0]
        for part in candidate["content"]["parts"]:
            pieces = [{"text": piece} for piece in halves(part["text"])] if part.keys() == {"text"} else [part]
            for piece in pieces:
                content = {"role": "model", "parts": [piece]}
                yield {"responseId": body["responseId"], "candidates": [{"index": 0, "content": content}]}
        yield {**body, "candidates": [{**candidate, "content": {"role": "model", "parts": [{"text": ""}]}}]}


APIS = {"chat": Chat(), "responses": Responses(), "anthropic": Anthropic(), "gemini": Gemini()}
