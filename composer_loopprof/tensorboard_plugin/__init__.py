"""The TensorBoard plugin: its routes, and the runs that it finds."""
