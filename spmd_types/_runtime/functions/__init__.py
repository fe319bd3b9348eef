"""Declaring the types of autograd Functions."""
