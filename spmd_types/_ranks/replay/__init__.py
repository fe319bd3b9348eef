"""Replaying a script's ranks one after another, each in a process of its own with no devices."""
