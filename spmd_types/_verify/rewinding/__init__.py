"""Going backwards through the tapes of all ranks, to find the true gradient."""
