"""What `loopprof run` puts into a script that never mentions the profiler."""
