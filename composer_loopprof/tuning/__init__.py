"""The command's side of short runs: starting and ending one, and trying fixes in several."""
