"""The `loopprof` program, one command per file."""
