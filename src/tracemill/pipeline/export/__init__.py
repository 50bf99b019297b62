"""Writes the exports, whose formats are in `tracemill.views.exports`.

`stage.py` writes those of a build. `later.py` writes one from a folder that is already built, with the help of the
copies that `side_copies.py` keeps there.
"""
