"""Following types through the text."""
