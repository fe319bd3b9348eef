"""Where the mode sends each function that PyTorch hands to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeAlias

from .._ops import Invocation, Result, lookup, registry
from .._runtime.scope import Scope

Handler: TypeAlias = Callable[[Scope, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Called with the scope and the call, with the mode popped. It makes the call itself."""

_MOST_ROUTES = 10_000


class Route:
    __slots__ = ("handler", "invocation", "is_view", "paused_handler")

    def __init__(
        self, invocation: Invocation, handler: Handler | None, paused_handler: Handler | None
    ) -> None:
        self.invocation, self.handler, self.paused_handler = invocation, handler, paused_handler
        self.is_view = invocation.op.view


UNCHECKED: Final = Route(lookup(len), None, None)
"""For functions that look at no values."""

routes: Final[dict[Any, Route]] = {}
_handlers: Final[dict[Any, Handler | None]] = {}
_paused_handlers: Final[dict[Any, Handler]] = {}
registry.on_change.append(routes.clear)

CUSTOM_OPS: Final = "*::*"
"""To `handles`, every operator from outside `aten` that has no handler of its own."""


def handles(*functions: Any, paused: bool = False) -> Callable[[Handler], Handler]:
    """Register a handler for functions, or for `torch.ops` by names such as `aten::cat`.

    With `paused` it is called while ops are not typed, instead of while they are.
    """

    def register(handler: Handler) -> Handler:
        for function in functions:
            (_paused_handlers if paused else _handlers)[function] = handler
        routes.clear()
        return handler

    return register


def never_check(*functions: Any) -> None:
    _handlers.update(dict.fromkeys(functions))
    routes.clear()


def operator_name(func: Any) -> str | None:
    """Such as `aten::cat`, if `func` is one of `torch.ops` or an overload of one."""
    name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None)
    return name if isinstance(name, str) else None


def route_for(func: Any) -> Route:
    invocation = lookup(func)
    key = func if func in _handlers else operator_name(func)
    if _handlers.get(key) is None and (key in _handlers or invocation.op.result is Result.METADATA):
        route = UNCHECKED
    else:
        is_custom = isinstance(key, str) and not key.startswith("aten::")
        handler = _handlers.get(key) or (_handlers.get(CUSTOM_OPS) if is_custom else None)
        route = Route(invocation, handler, _paused_handlers.get(key))
    if len(routes) > _MOST_ROUTES:
        routes.clear()
    routes[func] = route
    return route
