"""What the adapters of all trainers are built from."""
