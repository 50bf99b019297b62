"""Follows the idea tree of a research run through its events, for the recorder, the Arbor adapter and the views.

Start with `changes.py`, which applies events to the tree. `history.py` tells what was known and merged when each idea
was proposed, and `trajectory.py` makes the rows of trajectory.jsonl.
"""
