"""Parameters that no module holds are known by the variables that hold them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from torch import Tensor

from .._core.diagnostics.locations import is_library
from .._runtime.memory import is_parameter
from .._runtime.tags import is_dtensor
from .._torch.frames import stack
from .._torch.private import DisableTorchFunction

_MOST_FRAMES: Final = 3
_DEEPEST: Final = 3
_MOST_ITEMS: Final = 4096


def parameters_in_variables() -> list[tuple[str, str, str, Tensor]]:
    """The function, name and pattern of each, such as `layers[2][0]` and `layers[*][0]`.

    Of several variables, the one defined first counts: later ones are lists and loop variables.
    """
    found: dict[int, tuple[str, str, str, Tensor]] = {}
    with DisableTorchFunction():
        for function, variables in _namespaces():
            for variable, value in list(variables.items()):
                if variable.isidentifier() and not variable.startswith("__"):
                    for name, pattern, tensor in _within(value, variable, variable, _DEEPEST):
                        found.setdefault(id(tensor), (function, name, pattern, tensor))
    return list(found.values())


def _namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    frames = [frame for frame in stack() if not is_library(frame)][:_MOST_FRAMES]
    for frame in reversed(frames):
        module = frame.f_globals.get("__name__")
        yield f"{module}.<module>", frame.f_globals
        yield f"{module}.{frame.f_code.co_name}", frame.f_locals


def _within(value: Any, name: str, pattern: str, depth: int) -> Iterator[tuple[str, str, Tensor]]:
    # Not `isinstance`, which would wake lazy proxies.
    cls = type(value)
    if issubclass(cls, Tensor):
        if value.requires_grad and is_parameter(value) and not is_dtensor(value):
            yield name, pattern, value
    elif depth and cls in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        for key, item in list(value.items() if cls is dict else enumerate(value)):
            if type(key) in (int, str):
                is_block = type(key) is int and not issubclass(type(item), Tensor)
                step = "*" if is_block else repr(key)
                yield from _within(item, f"{name}[{key!r}]", f"{pattern}[{step}]", depth - 1)
