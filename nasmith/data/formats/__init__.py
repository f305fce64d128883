"""Detects the format of a dataset, and reads its images and labels as a `Source`."""
