"""Launching and auditing real ranks."""
