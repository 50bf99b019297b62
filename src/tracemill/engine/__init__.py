"""Runs a build's tasks, reuses their results and replaces the output folder in one step. It knows nothing of logs.

Start with `tasks.py`, which says what a task and its key promise, and then `runner.py`. `state.py` is what a folder
remembers for the next build. `executors/` run the tasks, and `commit/` puts their files in place.
"""
