"""Changes a conversation before a view turns it into rows.

Start at `editor.py`, which applies the edits in their order: masks, `strip.py`, `supply.py` and `transform.py`.
`overflow.py` then fits the result to `--max-tokens`, and `stored.py` keeps edited conversations for a release.
"""
