"""A model on loopback that gives scripted replies, and keeps what it received and what it sent."""

import itertools
import json
import threading
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from real_writers.apis import APIS, Answer, halves
from real_writers.scenarios import Ending, Reply
from real_writers.turns import PAGES

TOKENS_OF_AN_IMAGE = 85
TOKENS_OF_A_SERVER_CALL = 20
NUMBERS = itertools.count()
SPARE_REPLY = Reply("I have nothing to add.")  # For a writer that asks once more than the script expects.


@dataclass
class Exchange:
    prompt: list
    tools: dict  # The parameters of each function, by its name.
    reply: list  # Several turns, where the server ran a tool.
    ending: Ending


@dataclass
class Script:
    """One writer's conversation with the model."""

    name: str
    api: str
    replies: list  # Those not yet given.
    shell_call: object  # Returns the name and arguments of the call that runs a command.
    exchanges: list = field(default_factory=list)
    stored: dict = field(default_factory=dict)  # The turns that each response's id stands for.
    errors: list = field(default_factory=list)

    def answer(self, request):
        """Returns the next reply and its response, and notes the exchange."""
        api = APIS[self.api]
        prompt, tools = api.prompt(request), api.tools(request)
        # The Responses API carries over all of an earlier prompt but its instructions.
        own = int(bool(request.get("instructions")))
        if previous := request.get("previous_response_id"):
            prompt = prompt[:own] + self.stored[previous] + prompt[own:]

        # A request without tools is the writer's own business, such as a title for the session.
        reply = self.replies.pop(0) if tools and self.replies else SPARE_REPLY
        if reply.ending is Ending.SERVER_ERROR:
            return reply, None

        answer_id = f"{next(NUMBERS):06}"
        calls = [(f"call_{answer_id}c{at}", *self.shell_call(command)) for at, command in enumerate(reply.commands)]
        read = count_tokens(prompt) + len(json.dumps(tools)) // 4 + len(PAGES) // 4 * (reply.server_tool == "search")
        written = len(reply.text + reply.reasoning + json.dumps([call[1:] for call in calls])) // 4 + 1
        written += TOKENS_OF_A_SERVER_CALL * bool(reply.server_tool)
        body = api.body(Answer(answer_id, request.get("model", "mock"), reply, calls, read, written))
        if tools:
            self.exchanges.append(Exchange(prompt, tools, api.reply(body), reply.ending))
        self.stored[body.get("id")] = prompt[own:] + api.reply(body)
        return reply, body


def count_tokens(turns):
    """Returns a likely count, since tracemill holds a log against the counts in it."""
    letters = sum(len("".join(turn.texts)) + len(json.dumps(turn.calls)) for turn in turns)
    return letters // 4 + sum(4 + TOKENS_OF_AN_IMAGE * len(turn.images) for turn in turns)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        script = self.server.scripts[self.path.split("/")[1]]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            reply, body = script.answer(request)
        except Exception:
            script.errors.append(traceback.format_exc())
            self.send_json(400, {"error": {"type": "invalid_request_error", "message": "The mock cannot read this."}})
            return
        if body is None:
            self.send_json(500, {"type": "error", "error": {"type": "api_error", "message": "Internal server error"}})
        elif request.get("stream") or "streamGenerateContent" in self.path:
            self.send_stream(APIS[script.api], reply, body)
        else:
            self.send_json(200, body)

    def send_json(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(data)

    def send_stream(self, api, reply, body):
        lines = [
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
            for event in api.events(body)
        ]
        if reply.ending in (Ending.STREAM_ENDS, Ending.CONNECTION_DROPS):
            last = next(at for at, line in enumerate(lines) if halves(reply.text)[0] in line)
            lines = lines[: last + 1]
        elif api.last_line:
            lines.append(api.last_line)

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(line), line.encode()) for line in lines)
        if reply.ending is Ending.CONNECTION_DROPS:
            self.close_connection = True
        else:
            chunks += b"0\r\n\r\n"
        self.wfile.write(chunks)

    def log_message(self, *_):
        pass


@contextmanager
def serving(scripts):
    """Yields the server's URL. A script is played at that URL followed by its name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.scripts = {script.name: script for script in scripts}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
