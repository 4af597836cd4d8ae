"""A model of a job's allocations, from a trace or a snapshot: its peak, and what would fit."""
