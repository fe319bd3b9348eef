"""Testing a Function's declaration against its kernel, in one process."""
