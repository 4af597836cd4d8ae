"""Samples of Python stacks, taken inside the loop's process and inside loader workers."""
