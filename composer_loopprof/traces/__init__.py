"""Trace files: finishing, reading, merging and summing them up. Nothing here imports torch."""
