"""From the tapes and their true gradients to findings and a verdict."""
