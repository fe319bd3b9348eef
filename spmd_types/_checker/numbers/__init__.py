"""Values that leave their tensors, and come back to decide an update."""
