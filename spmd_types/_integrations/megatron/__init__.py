"""megatron-core: its meshes, its parameters, its autograd Functions and its gradient buffers."""

from . import bookkeeping, functions, gradients, modules  # noqa: F401
