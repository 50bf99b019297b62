"""Declares every table and view once, as a row class whose fields carry an Arrow type and a description.

Start with tables.py and views.py. columns.py derives a schema from a row class, and arrow.py turns rows into tables.
"""
