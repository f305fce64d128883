"""Authentication and request limits."""
