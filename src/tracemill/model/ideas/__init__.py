"""Idea trees: joining ideas to their rewards, and the history of a run."""
