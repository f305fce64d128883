"""Utilities with no knowledge of the domain."""
