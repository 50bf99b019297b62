"""Turns logs into a built folder. Start with `stages.py`, which calls the stages in this order:

- `plan/` recognises the files, and packs them into parts of about one size.
- `read/` parses each part into shards of the tables, and takes over the rows of built folders.
- `reconcile/` settles what spans shards: repeated records, annotations, scores and rewards.
- `select/` decides which traces each view takes, and in which split.
- `views.py` makes each shard's training rows.
- `export/` writes the exports.
- `describe/` writes the manifest, the summary and the card.

Each package's `stage.py` is its entry point. `build.py` runs the stages under the output's lock, and commits the
result. Work on one shard is a task of the engine. Polars is for the driver, which looks across shards, so a module
that holds tasks avoids importing it.
"""
