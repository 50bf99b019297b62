"""Runs a plain tool loop on the OpenAI and Anthropic SDKs, under the tracer that the argument names."""

import json
import os
import sys

import anthropic
import openai
from jobs import MODELS, SYSTEM, base64_image, base_url, going_on, image_url, read_jobs
from openai.lib.streaming.chat import ChatCompletionStreamState
from span_files import traced

BASH = {"name": "bash", "description": "Runs a command."}
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}


def run(arguments):
    return f"Ran {arguments['command']}\n"


class Chat:
    def __init__(self, job):
        self.job = job
        self.client = openai.OpenAI(base_url=base_url(job), api_key="none")
        self.history = [{"role": "system", "content": SYSTEM}]

    def with_image(self, question):
        return [{"type": "text", "text": question}, {"type": "image_url", "image_url": {"url": image_url(self.job)}}]

    def step(self):
        """Asks for one reply and runs its calls. Returns whether there were any."""
        tools = [{"type": "function", "function": {**BASH, "parameters": PARAMETERS}}]
        request = {"model": MODELS["chat"], "messages": list(self.history), "tools": tools}
        if self.job.stream:
            state = ChatCompletionStreamState()
            chunks = self.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
            for chunk in chunks:
                state.handle_chunk(chunk)
            response = state.current_completion_snapshot
        else:
            response = self.client.chat.completions.create(**request)
        message = response.choices[0].message
        self.history.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls or []:
            result = run(json.loads(call.function.arguments))
            self.history.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return bool(message.tool_calls)


class Responses:
    def __init__(self, job):
        self.job = job
        self.client = openai.OpenAI(base_url=base_url(job), api_key="none")
        self.history = []
        self.previous = {}

    def with_image(self, question):
        return [{"type": "input_text", "text": question}, {"type": "input_image", "image_url": image_url(self.job)}]

    def step(self):
        tools = [{"type": "function", **BASH, "parameters": PARAMETERS}]
        if self.job.needs == "server search":
            tools.append({"type": "web_search"})
        if self.job.needs == "server code":
            tools.append({"type": "mcp", "server_label": "sums", "server_url": self.job.url})
        request = {"model": MODELS["responses"], "instructions": SYSTEM, "input": list(self.history), "tools": tools}
        if self.job.stream:
            *_, last_event = self.client.responses.create(**request, **self.previous, stream=True)
            response = last_event.response
        else:
            response = self.client.responses.create(**request, **self.previous)
        if self.job.needs == "stored history":
            self.history, self.previous = [], {"previous_response_id": response.id}
        else:
            self.history += [item.model_dump(exclude_none=True) for item in response.output]
        calls = [item for item in response.output if item.type == "function_call"]
        for call in calls:
            result = run(json.loads(call.arguments))
            self.history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        return bool(calls)


class Anthropic:
    def __init__(self, job):
        self.job = job
        self.client = anthropic.Anthropic(base_url=base_url(job), api_key="none")
        self.history = []

    def with_image(self, question):
        source = {"type": "base64", "media_type": "image/png", "data": base64_image(self.job)}
        return [{"type": "text", "text": question}, {"type": "image", "source": source}]

    def step(self):
        api, tools = self.client.messages, [{**BASH, "input_schema": PARAMETERS}]
        request = {"model": MODELS["anthropic"], "max_tokens": 1000, "system": SYSTEM, "messages": list(self.history)}
        if self.job.needs == "server search":
            tools.append({"type": "web_search_20250305", "name": "web_search"})
        if self.job.needs == "server code":
            api = self.client.beta.messages
            tools.append({"type": "mcp_toolset", "mcp_server_name": "sums"})
            request["mcp_servers"] = [{"type": "url", "name": "sums", "url": self.job.url}]
        if self.job.stream:
            with api.stream(**request, tools=tools) as stream:
                message = stream.get_final_message()
        else:
            message = api.create(**request, tools=tools)
        blocks = [block.model_dump(exclude_none=True) for block in message.content]
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in message.content if block.type == "tool_use"]
        if calls:
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": run(call.input)} for call in calls]
            self.history.append({"role": "user", "content": results})
        return bool(calls)


def instrument(tracer):
    if tracer == "own":
        os.environ["ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE"] = "content"
        return
    # Anthropic's SDK still writes its own spans beside these, without their messages, as it does for any user.
    if tracer == "openllmetry":
        from opentelemetry.instrumentation.anthropic import AnthropicInstrumentor
        from opentelemetry.instrumentation.openai import OpenAIInstrumentor

        # With the default, it logs no prompt that has an image.
        settings = {"upload_base64_image": None}
    else:
        from openinference.instrumentation.anthropic import AnthropicInstrumentor
        from openinference.instrumentation.openai import OpenAIInstrumentor

        settings = {}
    AnthropicInstrumentor(**settings).instrument()
    OpenAIInstrumentor(**settings).instrument()


def converse(job):
    loop = {"chat": Chat, "responses": Responses, "anthropic": Anthropic}[job.api](job)
    for question in job.questions:
        loop.history.append({"role": "user", "content": loop.with_image(question) if job.image else question})
        with going_on():
            while loop.step():
                pass


instrument(sys.argv[1])
for job in read_jobs():
    with traced(job):
        converse(job)
