"""Writes files for other programs, from a dataset's Parquet files alone.

An export is a function that takes an `ExportTarget`, so start at `target.py`. `trainers.py`, `verl.py` and
`tokens.py` read the rows of a view. `arbor.py` and `verifiers.py` mostly read the tables.
"""
