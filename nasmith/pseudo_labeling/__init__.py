"""Generates the labels that a dataset lacks with trained teacher models."""
