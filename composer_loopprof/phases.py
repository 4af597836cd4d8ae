"""The phases that a step's time is divided into."""

# The order is part of the record's format.
PHASES = (
    "data",
    "to_device",
    "forward",
    "loss",
    "backward",
    "optimizer",
    "metrics",
    "callbacks",
    "checkpoint",
    "profiler",
    "other",
)
