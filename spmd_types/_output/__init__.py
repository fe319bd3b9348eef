"""What a command prints: text, JSON, SARIF and GitHub annotations."""
