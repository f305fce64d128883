"""Measurements of speed and search quality. See docs/benchmarks.md."""
