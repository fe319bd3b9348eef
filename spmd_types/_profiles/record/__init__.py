"""Inferring a profile from real ranks."""
