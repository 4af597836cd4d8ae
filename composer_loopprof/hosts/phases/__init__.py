"""Finding the phases of a loop that no trainer splits, for both `attach` and `loopprof run`."""
