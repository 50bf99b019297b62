"""Runs the functions that a user gives to `--transform` and `--score`.

Start with hook.py, which names, loads and calls one. program.py runs its file and notes the files that it reads.
"""
