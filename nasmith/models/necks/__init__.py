"""Feature pyramid modules."""
