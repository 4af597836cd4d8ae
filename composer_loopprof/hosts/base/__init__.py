"""What the adapters of all hosts are built from."""
