"""Settles what spans shards, and so gives the tables their final rows. Start with `stage.py`.

`runs.py`, `repeats.py` and `rewards.py` look across all shards and say what must change. `amend.py` makes those
changes in one shard. `scores.py` calls the hooks of `--score`.
"""
