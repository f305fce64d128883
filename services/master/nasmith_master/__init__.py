"""The REST API, the search loop and the database."""
