"""Logs of evaluation harnesses, in which each rollout has a task and scores: Harbor, Inspect and tau-bench.

Each is read on its own. tau_bench.py is the shortest; harbor/ and inspect/ say where to start.
"""
