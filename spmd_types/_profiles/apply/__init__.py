"""Giving a program the types of a profile."""
