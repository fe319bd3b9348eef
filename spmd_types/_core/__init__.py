"""The type system itself. Nothing here imports torch."""
