"""A built folder: its manifest, its shards and how to read them."""
