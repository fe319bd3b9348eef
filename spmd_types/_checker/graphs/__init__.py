"""CUDA graphs, whose capture runs no kernel and whose replay runs no Python."""
