"""The types that the other packages pass to each other. Nothing here needs Arrow or knows a log format.

Start with `message.py`, then `tool.py` and `conversation.py`. `incomplete.py` has the reasons to doubt a reply.
`jsontext.py`, `fields.py`, `arrays.py` and `times.py` turn logged values into Python ones, and `escaping.py` keeps them
harmless on the way out. `ideas/` follows the idea tree of a research run.
"""
