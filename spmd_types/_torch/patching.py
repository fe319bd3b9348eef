"""The one way to change PyTorch, or another library. A target that is missing is recorded."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeAlias, TypeVar

Undo: TypeAlias = Callable[[], object]
Change: TypeAlias = Callable[[], Undo]
Original: TypeAlias = Callable[..., Any]
_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])

_ABSENT: Final = object()

_in_force: Final[dict[Undo, tuple[Any, str, Any]]] = {}
_spared: Final[dict[tuple[int, str], list[Any]]] = {}
"""For an attribute that the program has patched over ours, the values that lead to ours."""

missing: Final[dict[str, None]] = {}
"""A sentence for each target that was not found. Every summary lists them as unverified."""


def note_missing(owner: str, name: str, tested_with: str | None = None) -> None:
    tested = f"; tested with {tested_with}" if tested_with else ""
    missing[f"{owner} has no `{name}`, so what it does is not followed{tested}"] = None


class Patches:
    """A set of changes, in force while any thread is inside `applied()`.

    One that is added meanwhile is made at once. A `permanent` set is always in force.
    """

    def __init__(self, *, permanent: bool = False) -> None:
        self._lock = threading.RLock()
        self._changes: list[Change] = []
        self._undos: list[Undo] = []
        self._users = int(permanent)

    def add(self, change: Change) -> Change:
        """For a change that is not to an attribute, such as a hook."""
        with self._lock:
            self._changes.append(change)
            if self._users:
                self._undos.append(change())
        return change

    def define(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """`owner.name` becomes `make(what it would be)`. That is None if there is no such name."""

        def change() -> Undo:
            if _spared and _is_spared(owner, name):
                return lambda: None
            return _set(owner, name, make(getattr(owner, name, None)))

        self.add(change)

    def define_once(self, owner: Any, name: str, value: Any) -> None:
        """Set `owner.name` until the set is next undone, and do not set it again."""
        with self._lock:
            self._undos.append(_set(owner, name, value))

    def replace(
        self, owner: Any, name: str, make: Callable[[Any], Any], *, optional: bool = False
    ) -> None:
        """`define`, for a name that should exist. An `optional` one does only in some versions."""
        if hasattr(owner, name):
            self.define(owner, name, make)
        elif not optional:
            package = getattr(owner, "__module__", None)
            title = getattr(owner, "__name__", type(owner).__name__)
            note_missing(f"{package}.{title}" if package else title, name)

    def wrap(
        self, owner: Any, *names: str, also: Sequence[Any] = (), optional: bool = False
    ) -> Callable[[_Wrapper], _Wrapper]:
        """Decorate `wrapper(original, *args, **kwargs)`, to stand for functions or methods.

        `also` are modules that may have imported them.
        """

        def decorate(wrapper: _Wrapper) -> _Wrapper:
            for name in names:
                make = _standing_for(owner, name, wrapper)
                self.replace(owner, name, make, optional=optional)
                for importer in also if hasattr(owner, name) else ():
                    self.replace(importer, name, functools.partial(_of, owner, name), optional=True)
            return wrapper

        return decorate

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    for change in list(self._changes):
                        self._undos.append(change())
            yield
        finally:
            with self._lock:
                self._users -= 1
                while not self._users and self._undos:
                    self._undos.pop()()


def _set(owner: Any, name: str, value: Any) -> Undo:
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    def undo() -> None:
        del _in_force[undo]
        delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)

    _in_force[undo] = owner, name, value
    return undo


@contextlib.contextmanager
def sparing_the_programs_patches() -> Iterator[None]:
    """For undoing while the program goes on. What it has put over a patch of ours stays.

    Ours is then still beneath it, and so is not made again.
    """
    ours: dict[tuple[int, str], tuple[Any, list[Any]]] = {}
    for owner, name, value in list(_in_force.values()):
        ours.setdefault((id(owner), name), (owner, []))[1].append(value)
    covered = []
    for (_, name), (owner, values) in ours.items():
        top = vars(owner).get(name, _ABSENT)
        if top is not _ABSENT and not any(top is value for value in values):
            covered.append((owner, name, top))
            _spared[id(owner), name] = [top, *values]
    try:
        yield
    finally:
        for owner, name, top in covered:
            setattr(owner, name, top)


def _is_spared(owner: Any, name: str) -> bool:
    now = vars(owner).get(name, _ABSENT)
    return any(now is each for each in _spared.get((id(owner), name), ()))


def _of(owner: Any, name: str, _: object) -> Any:
    return getattr(owner, name)


def _standing_for(owner: Any, name: str, wrapper: Original) -> Callable[[Original], Any]:
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    # Remembered, since some programs start and stop checking at every step.
    last: list[Any] = [None, None]

    def make(original: Original) -> Any:
        if last[0] is not original:

            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            last[:] = original, staticmethod(patched) if is_static else patched
        return last[1]

    return make


while_checking: Final = Patches()
"""In force from when the first thread starts checking until the last one stops."""

for_good: Final = Patches(permanent=True)
"""For a process that ends with its script."""
