"""Exports a trained network as files that run without nasmith, and measures its latency."""
