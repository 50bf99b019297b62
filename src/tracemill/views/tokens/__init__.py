"""Turns rows into tokens."""
