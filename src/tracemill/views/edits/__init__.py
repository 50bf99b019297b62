"""Changes a conversation before a view turns it into rows.

Start at `editor.py`, which applies the edits in their order: `toolset/`, masks, `strip.py`, `supply.py` and
`transform.py`. `overflow.py` then fits the result to `--max-tokens`. Both ask `grounding.py` what a reply quotes from
its context. `stored.py` keeps edited conversations for a release.
"""
