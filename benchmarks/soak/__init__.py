"""Real jobs under seeded random faults, each against a twin with no profiler. `make soak` runs them."""
