"""The `spmd-types` program and the pytest plugin."""
