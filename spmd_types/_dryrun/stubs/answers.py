"""Telling a script what it expects to hear."""

from __future__ import annotations

from typing import Any

from ..._torch.frames import called_by_program
from ..._torch.patching import Original, for_good


def tell_program(owner: Any, name: str, answer: Original, *, optional: bool = False) -> None:
    """The program gets `answer(...)`. PyTorch, which would act on it, still gets the truth."""

    @for_good.wrap(owner, name, optional=optional)
    def ask(original: Original, *args: Any, **kwargs: Any) -> Any:
        return (answer if called_by_program() else original)(*args, **kwargs)
