"""Rewriting shards and exports with their findings redacted."""
