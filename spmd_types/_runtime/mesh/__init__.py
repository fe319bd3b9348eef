"""Naming axes, and the current mesh."""
