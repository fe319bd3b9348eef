"""The checking engine. Importing it registers its handlers, and changes nothing in PyTorch."""

from . import buckets, raw_collectives, tensor_methods, torch_hooks
from .context import SpmdTypeMode, typecheck

__all__ = [
    "SpmdTypeMode",
    "buckets",
    "raw_collectives",
    "tensor_methods",
    "torch_hooks",
    "typecheck",
]
