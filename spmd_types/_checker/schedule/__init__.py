"""Checking only some steps of a training loop: leaving after one, and coming back for another."""
