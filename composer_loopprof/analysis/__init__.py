"""From what was recorded to statistics and conclusions."""
