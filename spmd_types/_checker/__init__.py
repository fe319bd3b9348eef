"""The checking engine. Importing it registers its handlers, and changes nothing in PyTorch."""

from . import patches  # noqa: F401
from .autograd import custom_ops, under_transforms  # noqa: F401
from .context import SpmdTypeMode, typecheck
from .distributed import check, objects  # noqa: F401
from .graphs import replays  # noqa: F401
from .memory import buckets  # noqa: F401
from .numbers import uses  # noqa: F401
from .ops import tensor_methods  # noqa: F401

__all__ = ["SpmdTypeMode", "typecheck"]
