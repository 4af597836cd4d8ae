"""The peak of a job's memory, and what would fit."""
