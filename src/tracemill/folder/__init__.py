"""Defines what a built folder holds, and reads and writes its files.

Start with manifest.py, which lists a folder's files, and schema/, which declares their columns. paths.py names the
files and parquet.py writes them. shards.py reads them with Arrow, frames.py with Polars, and trees.py as message trees.
formulas.py reads scores by name, and verification.py checks a whole folder.
"""
