"""Starts and supervises the master, the controller and Ray."""
