"""The benchmarks that need a CUDA device. `make test-gpu` runs them."""
