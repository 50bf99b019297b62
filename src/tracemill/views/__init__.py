"""Training sets, computed from the tables alone, one shard at a time."""
