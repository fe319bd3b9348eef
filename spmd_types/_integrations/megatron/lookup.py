"""Finding parts of Megatron, which moves them between releases."""

from __future__ import annotations

import importlib
from typing import Any


def find(path: str) -> Any:
    """The module, or the `module:name`, under `megatron.core`. If it is gone, an empty class."""
    module, _, name = path.partition(":")
    try:
        found = importlib.import_module(f"megatron.core.{module}")
        return getattr(found, name) if name else found
    except (ImportError, AttributeError):
        return type("Absent", (), {})
