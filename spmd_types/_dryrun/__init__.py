"""`spmd-types check`: running a script's ranks one at a time, on tensors with no data."""
