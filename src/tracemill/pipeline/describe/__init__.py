"""Everything that a built folder holds: Parquet shards, exports, the summary and the card."""
