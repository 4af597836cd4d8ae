"""torch.profiler cycles in the training process, from the schedule's action to the saved file."""
