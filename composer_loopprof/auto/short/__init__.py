"""Inside a job that runs only for a few steps, under `loopprof run --steps` or `loopprof tune`."""
