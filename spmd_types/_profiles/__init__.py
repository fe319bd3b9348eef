"""Recording the types of a program that has no annotations, and applying them to it."""

from __future__ import annotations

import importlib
from typing import Any


def applier_for(profile: object) -> Any:
    """The observer that applies `profile`. Pickling this function does not load torch."""
    return importlib.import_module(f"{__name__}.apply.applier").Applier(profile)
