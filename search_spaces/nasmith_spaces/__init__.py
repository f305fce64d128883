"""The built-in search spaces. They register through entry points, like any plug-in."""
