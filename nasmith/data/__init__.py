"""Discovers, validates, decodes, splits and caches datasets."""
