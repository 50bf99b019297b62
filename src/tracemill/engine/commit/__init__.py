"""Replaces an output folder in one step, so that a reader or a crash finds the old build or the new one.

`workspace.py` has the interface. `local_workspace.py` implements it by swapping two folders, and `s3_workspace.py` by
writing one manifest.
"""
