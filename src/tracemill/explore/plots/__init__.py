"""Draws plots of a dataset. Each is a `Chart`, an image with a title, which any page can embed.

Start with charts.py, which has the shared style. Each of the other modules plots one subject.
"""
