"""YAML files: the `profiler:` block, and whole jobs."""
