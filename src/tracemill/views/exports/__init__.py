"""Exports: files for other programs, written from a dataset's Parquet files alone."""
