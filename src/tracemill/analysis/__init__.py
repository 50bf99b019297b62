"""A training run by step and by task, as lazy frames over its tables."""
