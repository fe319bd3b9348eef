"""Inference: what `check` can say of a script that declares no types.

Each replayed rank writes a trace of its ops, with no values (`recording`). The command then works
out, from a rank's trace and a neighbour's on each axis, which tensors are equal on that axis, and
follows the script's own backward to each update (`solving`, which does not import torch).
"""
