"""Findings as data: their codes, their places and the exceptions that carry them."""

# Pickles of 0.4.0 look for it here.
from .diagnostic import Diagnostic

__all__ = ["Diagnostic"]
