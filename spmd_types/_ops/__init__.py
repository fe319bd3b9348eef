"""Tables of PyTorch's operations: what each is linear in, what it writes, and its dims."""

from .op import BoundCall, Op, Result
from .registry import Invocation, lookup

__all__ = ["BoundCall", "Invocation", "Op", "Result", "lookup"]
