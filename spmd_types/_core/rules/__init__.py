"""The typing rules. Each depends on its arguments alone."""
