"""Writing a replayed rank's trace."""
