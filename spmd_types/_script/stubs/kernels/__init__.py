"""Stand-ins for kernels that exist only for GPUs."""
