"""Reads the shapes that model providers put on the wire. No other package knows their keys.

Adapters and the recorder both call it, and it gives back the types of `model/`. Start with `messages.py`, which reads
a conversation, and `responses.py`, which reads what a call returned. Logs mix OpenAI's and Anthropic's content blocks
freely, so `blocks.py` reads both, and `gemini.py`, `bedrock.py` and `telemetry.py` translate theirs into those.
`requests.py` reads what a call sent, and `frameworks.py` what tracing tools log in place of the two bodies.
"""
