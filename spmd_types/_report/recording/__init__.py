"""Following a checked run for a report. It is imported only when one is asked for."""

from __future__ import annotations

import importlib
from typing import Any


def new_recorder() -> Any:
    """Pickling this function does not load torch."""
    return importlib.import_module(f"{__name__}.recorder").ReportRecorder()
