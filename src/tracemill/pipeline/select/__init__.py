"""Decides which traces each view takes, in which split, and why it leaves the others out. Start with `stage.py`.

The stage works on one Polars frame with a row for each trace, in the order of the shards. Each step adds columns. A
column of reasons holds a `Reason`, or null for a trace that passes.

`filters.py`, `splits.py` and `sampling.py` hold the steps that all views share, and `view_rules.py` each view's own.
`screen.py` runs `--dedup` and `--decontaminate`, whose tasks are in `duplicates.py` and `overlap.py`.
"""
