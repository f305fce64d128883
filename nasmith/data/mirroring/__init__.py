"""Decides from the training split whether horizontal flips are a safe augmentation."""
