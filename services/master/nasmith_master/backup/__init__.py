"""Backup and restore of the database, the trained models and the uploads."""
