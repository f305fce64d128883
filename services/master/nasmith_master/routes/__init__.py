"""The REST API, with one module for each resource."""
