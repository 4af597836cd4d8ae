"""One adapter per trainer: its events in, the loop's words out."""
