"""Trains and evaluates networks. Requires neither Ray nor the service."""
