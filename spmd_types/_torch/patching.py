"""Changes to PyTorch that last while any thread is checking, and are then undone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeAlias

Undo: TypeAlias = Callable[[], object]
Patch: TypeAlias = Callable[[], Undo]

_ABSENT: Final = object()
_lock = threading.RLock()
_patches: Final[list[Patch]] = []
_undos: Final[list[Undo]] = []
_users = 0


def register(patch: Patch) -> Patch:
    """Apply `patch` whenever checking starts, and now if it has started."""
    with _lock:
        _patches.append(patch)
        if _users:
            _undos.append(patch())
    return patch


def undo_later(undo: Undo) -> None:
    """Call `undo` when checking ends, for a change that was made since it began."""
    with _lock:
        _undos.append(undo)


def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """While checking, `owner.name` is `make(what it would be)`."""

    def patch() -> Undo:
        own = vars(owner).get(name, _ABSENT)
        setattr(owner, name, make(getattr(owner, name, None)))
        return lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)

    register(patch)


def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate `wrapper(original, *args, **kwargs)`, to stand for a function or method."""

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def make(original: Any) -> Any:
            def patched(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            patched.__wrapped__ = original  # type: ignore[attr-defined]
            return patched

        if hasattr(owner, name):
            replace(owner, name, make)
        return wrapper

    return decorate


@contextlib.contextmanager
def patched() -> Iterator[None]:
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1:
                for patch in list(_patches):
                    _undos.append(patch())
        yield
    finally:
        with _lock:
            _users -= 1
            while not _users and _undos:
                _undos.pop()()
