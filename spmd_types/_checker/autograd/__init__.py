"""Backward passes, hooks, autograd Functions and optimizers."""
