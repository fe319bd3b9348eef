"""Analysis of source text, which is never run."""
