"""What the writers' logs do not show, and so the replies that tracemill cannot get right.

Each limit is a pattern for tests' names, with the replies that it costs. The tests fail on any other reply, and also
when one of these comes right. docs/formats.md tells users the same.
"""

from fnmatch import fnmatchcase

from real_writers.apis import halves
from real_writers.scenarios import UNFINISHED

HALF = halves(UNFINISHED)[0]
AROUND_CODE = ["python()", "It is 42.", "Yes, it is even."]

# Whole replies that are not trained, since the log lacks a part of them or of their prompts.
LEFT_OUT = {
    # It drops the calls of servers' tools, and `previous_response_id`.
    "openllmetry:*-server-code": AROUND_CODE,
    "openllmetry:*-server-search": ["web_search()"],
    "openllmetry:*-stored-history": ["Once an hour."],
    # It hides large images.
    "openinference:otel:chat-*-large-image": ["I will look first.", "Many dots."],
    "openinference:otel:responses-*-large-image": ["I will look first.", "Many dots."],
    # It logs only that there was an image.
    "anthropic:*-large-image": ["I will look first.", "Many dots."],
    "anthropic:otel:anthropic-plain-image": ["I will look first.", "A few dots."],
    "anthropic:otel:anthropic-streamed-image": ["I will look first.", "A few dots."],
    # It rewrites the calls of servers' tools.
    "pydantic-ai:*-server-code": AROUND_CODE,
    "pydantic-ai:*-server-search": ["web_search()"],
}

# Replies that are trained but should not be, or not so. Nothing in the log sets them apart.
MISTRAINED = {
    # It drops the tool's definition too, and a short result is too small for the token counts to show.
    "openllmetry:otel:responses-*-server-code": AROUND_CODE[1:],
    # These log no stop reason.
    "openhands:openhands:chat-*-refusal": [UNFINISHED],
    "openhands:openhands:chat-*-token-limit": [UNFINISHED],
    "openhands:openhands:anthropic-*-refusal": [UNFINISHED],
    "openhands:openhands:anthropic-*-token-limit": [UNFINISHED],
    "openhands:openhands:responses-plain-refusal": [UNFINISHED],
    "openhands:openhands:responses-plain-token-limit": [UNFINISHED],
    "gemini-cli:*-refusal": [UNFINISHED],
    "gemini-cli:*-token-limit": [UNFINISHED],
    # LiteLLM makes up a stop reason and token counts for a stream that ends early.
    "openhands:*:chat-*-broken-stream": [HALF],
    "openhands:*:anthropic-*-broken-stream": [HALF],
}


def excused(limits, test_name):
    return [reply for pattern, replies in limits.items() if fnmatchcase(test_name, pattern) for reply in replies]
