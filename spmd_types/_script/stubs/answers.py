"""Telling a script what it expects to hear."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._torch.frames import called_by_program
from ..._torch.patching import Original, for_good


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def tell_all(owner: Any, name: str, answer: Original) -> None:
    """Dynamo wants a function of its own behind each name."""
    for_good.wrap(owner, name)(lambda original, *args, **kwargs: answer(*args, **kwargs))


def tell_program(owner: Any, name: str, answer: Original, *, optional: bool = False) -> None:
    """The program gets `answer(...)`. PyTorch, which would act on it, still gets the truth."""

    @for_good.wrap(owner, name, optional=optional)
    def ask(original: Original, *args: Any, **kwargs: Any) -> Any:
        return (answer if called_by_program() else original)(*args, **kwargs)
