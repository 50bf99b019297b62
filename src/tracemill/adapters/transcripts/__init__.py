"""Reads records that hold a whole conversation as a list of turns. Several families of adapters share this code.

Start at dialect.py, which makes an adapter from what is particular to one format. shapes.py finds the conversation in
a record, turns.py reads its turns, and masks.py decides which replies are trained.
"""
