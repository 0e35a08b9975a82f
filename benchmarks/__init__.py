"""Benchmarks against other libraries. Run one with `python -m benchmarks.<name>`."""
