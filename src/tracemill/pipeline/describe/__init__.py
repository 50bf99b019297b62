"""Describes a finished build: `stage.py` makes its manifest, `summary.py` its summary.md and `card.py` its README."""
