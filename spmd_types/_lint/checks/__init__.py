"""The mistakes that show without types."""
