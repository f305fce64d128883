"""Pydantic models and plain records: job settings, REST messages and dataset summaries."""
