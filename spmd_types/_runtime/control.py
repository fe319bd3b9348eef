"""Pausing the checker, and switching it to local mode."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, Final, TypeVar, overload

from .._torch.frames import frame_at
from .boundaries import Infer, typed_boundary
from .scope import Scope, current_scope, enter, is_ours_while_away

_F = TypeVar("_F", bound=Callable[..., Any])

unchecked_code: Final[dict[int, CodeType]] = {}
"""The code of the functions given to `register_no_typecheck`, by address."""


def is_checking(scope: Scope) -> bool:
    if scope.session is None or scope.paused:
        return False
    return not (unchecked_code and in_unchecked_code())


def in_unchecked_code() -> bool:
    frame: FrameType | None = frame_at(1)
    while frame is not None and id(frame.f_code) not in unchecked_code:
        frame = frame.f_back
    return frame is not None


def is_type_checking() -> bool:
    """Whether this thread is inside `typecheck()`, and not paused."""
    return is_checking(current_scope())


class _TypeChecking:
    def __bool__(self) -> bool:
        return is_type_checking()

    def __repr__(self) -> str:
        return f"TYPE_CHECKING({is_type_checking()})"


TYPE_CHECKING: Final = _TypeChecking()


class _Pause:
    """`no_typecheck()`: a context manager that can be reused, and a decorator."""

    def __init__(self) -> None:
        self._blocks: list[enter | Scope | None] = []

    def __enter__(self) -> None:
        scope = current_scope()
        block: enter | Scope | None = None
        if scope.session is not None and not scope.paused:
            scope.session.note_pause(scope)
            block = enter(scope.replace(paused=True))
            block.__enter__()
        elif scope.absent is not None and not scope.paused and is_ours_while_away(scope):
            scope.paused, block = True, scope
        self._blocks.append(block)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None:
        block = self._blocks.pop()
        if block is None:
            return
        if isinstance(block, Scope):
            block.paused = False
            if block.session is None:
                return
            block.refresh()
        else:
            block.__exit__(kind, error, traceback)
        if (session := current_scope().session) is not None:
            session.note_resumption()

    def __call__(self, fn: _F) -> _F:
        @functools.wraps(fn)
        def unchecked(*args: Any, **kwargs: Any) -> Any:
            with _Pause():
                return fn(*args, **kwargs)

        return unchecked  # type: ignore[return-value]


@overload
def no_typecheck(fn: _F, /) -> _F: ...
@overload
def no_typecheck() -> _Pause: ...
@overload
def no_typecheck(*, out_types: object, in_types: object = ...) -> Callable[[_F], _F]: ...
def no_typecheck(fn: Callable[..., object] | None = None, /, **kwargs: object) -> object:
    """Pause checking, for a block or for a function.

    With `out_types`, and perhaps `in_types`, it is `local_map` with an unchecked body.
    """
    if fn is not None:
        if not callable(fn):
            raise TypeError(f"no_typecheck: `fn` must be callable, got {type(fn).__name__}")
        if kwargs:
            raise TypeError("no_typecheck takes a function or keywords, not both")
        return _Pause()(fn)
    if not kwargs:
        return _Pause()
    unknown = [name for name in kwargs if name not in ("in_types", "out_types")]
    if unknown:
        raise TypeError(f"no_typecheck takes `in_types` and `out_types`, not `{unknown[0]}`")
    if "out_types" not in kwargs:
        raise TypeError("no_typecheck needs `out_types` when it is given `in_types`")
    in_types = kwargs.get("in_types", Infer)
    return typed_boundary(in_types, kwargs["out_types"], _Pause, is_type_checking)


def register_no_typecheck(fn: _F) -> _F:
    """Turn checking off whenever `fn` is running, however it is reached. Returns `fn` itself."""
    innermost = inspect.unwrap(fn)
    if not isinstance(innermost, FunctionType):
        raise TypeError(f"register_no_typecheck takes a Python function, got {fn!r}")
    unchecked_code[id(innermost.__code__)] = innermost.__code__
    return fn


@contextlib.contextmanager
def local() -> Iterator[None]:
    """Check a block by the local rules alone. It does nothing when checking is off."""
    scope = current_scope()
    if scope.absent is not None and is_ours_while_away(scope):
        before, scope.local = scope.local, True
        try:
            yield
        finally:
            scope.local = before
            scope.refresh()
    elif scope.session is None or scope.paused:
        yield
    else:
        with enter(scope.replace(local=True)):
            yield


def local_map(*, in_types: object = Infer, out_types: object) -> Callable[[_F], _F]:
    """Decorate a function whose body is checked locally, between declared inputs and outputs.

    `in_types` mirrors the positional arguments and `out_types` the result. A tensor's entry is a
    dict, a `PartitionSpec` or a pair of them; anything else's is None.
    """
    return typed_boundary(in_types, out_types, local, is_type_checking)
