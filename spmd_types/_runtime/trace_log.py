"""A log record for each typed operation."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence

from .._core.diagnostics.locations import user_location
from .._core.tensor_type import TensorType

logger = logging.getLogger("spmd_types.runtime.trace")


class _Switch:
    def __init__(self) -> None:
        self.enabled = os.environ.get("SPMD_TYPES_TRACE") == "1"


# An instance, since Dynamo 2.11 cannot set an attribute of a class.
Tracing = _Switch()


@contextlib.contextmanager
def trace(enabled: bool = True) -> Iterator[None]:
    """Log the types going into and out of every operation, in all threads."""
    before, Tracing.enabled = Tracing.enabled, enabled
    try:
        yield
    finally:
        Tracing.enabled = before


def log_types(
    name: str, inputs: Sequence[TensorType | None], output: TensorType | None = None
) -> None:
    if any(typ and typ.axes for typ in (*inputs, output)):
        shown = ", ".join(repr(typ or {}) for typ in inputs)
        # Asking for a trace is enough: the logger's level does not have to be lowered too.
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        record = f"{user_location()}  {name}({shown}) -> {output!r}"
        if logger.hasHandlers():
            logger.info("%s", record)
        elif logging.lastResort is not None and logger.isEnabledFor(logging.INFO):
            logging.lastResort.emit(logging.makeLogRecord({"msg": record}))
