"""Writes, and tensors whose parts differ in type."""
