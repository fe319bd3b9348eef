"""PyTorch's own kinds of parallelism."""
