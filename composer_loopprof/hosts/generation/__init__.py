"""Calls of a model's `generate`, as the steps of a stream of their own."""
