"""Local processes that act as ranks. It knows nothing of scripts."""
