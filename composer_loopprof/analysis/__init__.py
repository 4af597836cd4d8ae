"""Pure functions from what was recorded to statistics and conclusions."""
