"""Comparing values and matching collectives across real ranks."""
