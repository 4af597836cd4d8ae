"""Findings that rest on traces of a GPU."""
