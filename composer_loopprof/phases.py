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

# Kinds of label whose time lies inside the phases, and interrupts whichever one is open.
OVERLAPPING_KINDS = frozenset({"gc", "compile"})
