"""Reading a file, and resolving its names."""
