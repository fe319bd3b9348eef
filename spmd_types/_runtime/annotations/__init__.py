"""Declaring the types of tensors and modules."""
