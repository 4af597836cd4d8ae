"""The run folder: its names, formats, writers and readers."""
