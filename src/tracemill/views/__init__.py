"""Makes the training sets from the tables alone, one shard at a time.

A view is a function that yields rows, or `LeftOut` in place of a row. Start at `shard_views.py`, which passes once
over a shard. It hands each trace to `trace_rows.py`, where a branch becomes a `Conversation`, is edited and fitted
to the limit (`edits/`), and goes to a view: `text.py` or `tokens/sft_tokens.py`. The views `rl`, `preference` and
those of `ideas.py` take a whole trace. `output.py` writes the rows, and `decisions.py` records what became of each
trace. `chains.py` is a quick path to the same rows, and `exports/` turns them into other programs' files.
"""
