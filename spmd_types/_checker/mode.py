"""The TorchFunctionMode. A call that was seen before costs one lookup and one stamp."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Final

from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from .._core.diagnostics.errors import SpmdTypeError
from .._core.tensor_type import TensorType
from .._runtime.control import in_unchecked_code, unchecked_code
from .._runtime.memory import is_tracked, keep_pinned, tracked
from .._runtime.scope import Scope, current_scope, thread
from .._runtime.tags import ORIGIN, TYPE, Origin
from .._runtime.trace_log import Tracing
from .._runtime.tracebacks import filter_traceback
from .._torch.private import (
    count_function_modes,
    function_mode_at,
    function_modes_enabled,
    pop_function_mode,
    push_function_mode,
)
from .memo import BY_CLASS, coarse_token, exact_tokens
from .operands import stamp_results
from .ops.check import operate
from .routes import UNCHECKED, route_for, routes


class CheckingMode(TorchFunctionMode):
    """It has no state: what it does depends on the current scope alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = routes.get(func) or route_for(func)
        if route is UNCHECKED:
            return func(*args, **kwargs) if kwargs else func(*args)
        scope: Any = thread.scope or current_scope()
        memo = scope.memo
        if memo is None or (unchecked_code and in_unchecked_code()):
            if route.paused_handler is None or scope.session is None:
                return func(*args, **kwargs) if kwargs else func(*args)
            return route.paused_handler(scope, func, args, kwargs or {})
        try:
            if route.handler is not None:
                return route.handler(scope, func, args, kwargs or {})
            # The key is built here, because a call would cost as much as the rest.
            tokens, operands, local = [func], [], scope.local
            for value in args:
                cls = type(value)
                if cls is Tensor or cls is Parameter:
                    operands.append(value)
                    tokens.append(getattr(value, TYPE, Tensor))
                    if not (local or value.is_nested):
                        tokens += value.shape, value.dtype
                    if cls is Parameter and route.is_view:
                        keep_pinned(value)
                elif cls is str or (cls is int and not local):
                    tokens.append(value)
                elif local:
                    tokens.append(cls if cls in BY_CLASS else coarse_token(value, operands))
                else:
                    tokens.append(exact_tokens((value,), operands))
            if kwargs:
                named = tuple(kwargs.values())
                tokens += *kwargs, (coarse_token if local else exact_tokens)(named, operands)
            key = tuple(tokens)
            typ = memo.get(key)
            if typ is None or Tracing.enabled or (tracked and any(map(is_tracked, operands))):
                return operate(scope, route.invocation, func, args, kwargs or {}, shortcut=key)
        except SpmdTypeError as error:
            filter_traceback(error)
            raise
        result = func(*args, **kwargs) if kwargs else func(*args)
        scope.session.findings._ops_checked += 1
        if type(typ) is not TensorType:
            typ, what = typ
            setattr(result, ORIGIN, Origin(what))
        if type(result) is Tensor:
            # An op that returns its input has not changed it.
            result.__dict__.setdefault(TYPE, typ)
        else:
            stamp_results(result, typ)
        return result


MODE: Final = CheckingMode()


def mode_is_live() -> bool:
    """False inside an op that the mode is handling, whose inner calls are not the program's."""
    return function_modes_enabled() and _depth() is not None


def _depth() -> int | None:
    top = count_function_modes() - 1
    for at in range(top, -1, -1):
        if function_mode_at(at) is MODE:
            return top - at
    return None


def pop_mode() -> bool:
    """Take the mode off the stack, if it is on top."""
    size = count_function_modes()
    if size and function_mode_at(size - 1) is MODE:
        pop_function_mode()
        return True
    return False


push_mode: Final = functools.partial(push_function_mode, MODE)


class live_mode:
    """Have the mode on the stack for a block."""

    __slots__ = ("_pushed",)

    def __enter__(self) -> None:
        self._pushed = _depth() is None
        if self._pushed:
            push_mode()

    def __exit__(self, *exception: object) -> None:
        if self._pushed and (depth := _depth()) is not None:
            above = [pop_function_mode() for _ in range(depth + 1)][:-1]
            for mode in reversed(above):
                push_function_mode(mode)


def _restack(modes: Sequence[Any]) -> list[Any]:
    before = [pop_function_mode() for _ in range(count_function_modes())]
    for mode in modes:
        push_function_mode(mode)
    return before[::-1]


@contextlib.contextmanager
def mode_removed() -> Iterator[None]:
    """Have the mode off the stack for a block, wherever in the stack it is."""
    modes = _restack(())
    _restack([mode for mode in modes if mode is not MODE])
    try:
        yield
    finally:
        _restack(modes)


def lift_mode() -> list[Any]:
    """Take the mode off the stack, and return those that were beneath it."""
    modes = _restack(())
    _restack([mode for mode in modes if mode is not MODE])
    return list(itertools.takewhile(lambda mode: mode is not MODE, modes))


def restore_mode(beneath: Sequence[Any]) -> None:
    """Put it under the modes that have come since, as each will pop the top when it ends."""
    modes = _restack(())
    older = sum(_stays_at_bottom(x) or any(x is y for y in beneath) for x in modes)
    _restack([*modes[:older], MODE, *modes[older:]])


def _stays_at_bottom(mode: Any) -> bool:
    """As that of `set_default_device` must. `with torch.device()` skips `__enter__`."""
    return isinstance(mode, DeviceContext) and hasattr(mode, "old_device")


class unchecked:
    """Run the checker's own code, or PyTorch's, unchecked and unreported.

    With `observed`, the collectives in it still reach the session's observers.
    """

    __slots__ = ("_observed", "_outer", "_popped", "_scope")

    def __init__(self, scope: Scope, *, observed: bool = False) -> None:
        self._scope, self._observed = scope, observed

    def __enter__(self) -> None:
        scope: Any = self._scope
        self._outer, thread.scope = thread.scope, scope.when_paused()
        self._popped = not (self._observed and scope.session.watches_collectives) and pop_mode()

    def __exit__(self, *exception: object) -> None:
        if self._popped:
            push_mode()
        thread.scope = self._outer
