"""Reads what RL trainers write, with one module for each, and the rollouts of the recorder.

Start with `rollouts.py`, which most of them build on, and `verl.py`, which is a short example of its use.
"""
