"""What `check` adds to the stand-ins, for tensors without data and ranks without peers."""
