"""Runs tasks in local processes or on Ray.

`local_executor.py` drives the processes of `worker.py`, and `ray_executor.py` drives those of `ray_node.py`.
"""
