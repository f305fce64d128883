"""The Ray actor that prepares data, trains networks and reports to the master."""
