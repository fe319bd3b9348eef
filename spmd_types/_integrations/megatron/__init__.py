"""megatron-core: its meshes, its parameters, its autograd Functions and its gradient buffers."""

from . import functions, gradients, modules, optimizers, unchecked  # noqa: F401
