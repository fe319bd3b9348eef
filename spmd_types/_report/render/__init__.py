"""Turning what was recorded into the report's files."""
