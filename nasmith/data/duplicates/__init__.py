"""Finds near-duplicate images, and keeps them out of the held-out splits."""
