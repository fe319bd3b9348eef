"""Calls of `torch.distributed`."""
