"""Faster implementations of torch's layers, for training on a CPU."""
