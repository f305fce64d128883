"""One handler per trial role. Each returns the fields of a tell, or None after saving a checkpoint."""
