"""Torch modules, and the graphs and layer lists that they are built from."""
