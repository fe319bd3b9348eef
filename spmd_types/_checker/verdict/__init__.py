"""Accounting for each trained parameter: gaps in forward, trails in backward, then updates."""
