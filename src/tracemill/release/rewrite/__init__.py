"""Writes shards and exports again without their findings, and without what cannot be searched.

Start at `shard.py`, the task for one shard. It reaches the strings of a table through `columns.py`, and leaves out what
`tables.py`, `behind_attachments.py`, `recorded_tokens.py` and `tokens.py` say must go. `lengths.py` fits the rows
again, and `exports.py` and `packing.py` then make the files that are published.
"""
