"""Changes to PyTorch and Python that are never undone: the process ends with the script."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

_Function = Callable[..., Any]


def instead_of(owner: Any, name: str, *also: Any) -> Callable[[_Function], _Function]:
    """Decorate `stand_in(original, *args, **kwargs)`. `also` are modules that have imported it."""

    def decorate(stand_in: _Function) -> _Function:
        original = getattr(owner, name, None)
        if original is not None:

            @functools.wraps(original)
            def replaced(*args: Any, **kwargs: Any) -> Any:
                return stand_in(original, *args, **kwargs)

            for holder in (owner, *(each for each in also if hasattr(each, name))):
                setattr(holder, name, replaced)
        return stand_in

    return decorate


def called_by_program() -> bool:
    """In a stand-in, whether its caller is neither PyTorch nor this package."""
    frame = sys._getframe(3)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "spmd_types")


def tell_program(owner: Any, name: str, answer: _Function, *also: Any) -> None:
    """The program gets `answer(...)`. PyTorch, which would act on it, still gets the truth."""

    @instead_of(owner, name, *also)
    def ask(original: _Function, *args: Any, **kwargs: Any) -> Any:
        return (answer if called_by_program() else original)(*args, **kwargs)
