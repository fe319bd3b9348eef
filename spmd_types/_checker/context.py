"""`typecheck`: turning the checker on for a block or a function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, TypeAlias, cast, get_args

from typing_extensions import TypeVar

from .._core.diagnostics.errors import SpmdTypeError
from .._core.diagnostics.findings import Findings
from .._runtime.control import is_checking
from .._runtime.scope import OnError, Scope, current_scope, enter
from .._runtime.tracebacks import filter_traceback
from .._torch.patching import missing, while_checking
from .events import Observer
from .loader import load_integrations
from .memory.owners import drop_debts, settle_debts
from .mode import live_mode, unchecked
from .modules import module_events_for
from .session import CheckingSession, session_of
from .verdict.gaps import unseen
from .verdict.updates import account_unstepped

StrictMode: TypeAlias = Literal["strict", "permissive"]
_F = TypeVar("_F", bound=Callable[..., Any])
_Given = TypeVar("_Given", default=Findings | None)
"""What `with` gives."""


def _require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value is not None and not any(type(value) is type(c) and value == c for c in choices):
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


class Checking(Generic[_Given]):
    """A reusable context manager and decorator. It may be entered on several threads at once."""

    def __init__(
        self,
        strict_mode: StrictMode | None = None,
        local: bool | None = None,
        *,
        on_error: OnError | None = None,
        backward: bool | None = None,
        observers: Callable[[], Sequence[Observer]] = tuple,
        ambient: bool = False,
    ) -> None:
        """`observers` is called on each entry. An `ambient` block is a command's own."""
        _require_choice("strict_mode", strict_mode, get_args(StrictMode))
        _require_choice("local", local, (True, False))
        _require_choice("on_error", on_error, get_args(OnError))
        _require_choice("backward", backward, (True, False))
        self._strict = None if strict_mode is None else strict_mode == "strict"
        self._local, self._on_error, self._backward = local, on_error, backward
        self._observers, self._ambient = observers, ambient
        self._entered = threading.local()

    def __enter__(self) -> _Given:
        block = self._block()
        findings = block.__enter__()
        vars(self._entered).setdefault("blocks", []).append(block)
        return cast(_Given, None if self._on_error is None else findings)

    def __exit__(self, *exception: object) -> None:
        self._entered.blocks.pop().__exit__(*exception)
        if isinstance(exception[1], SpmdTypeError):
            filter_traceback(exception[1])

    def __call__(self, function: _F) -> _F:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"typecheck cannot decorate {function.__name__}, whose body runs after the call "
                "has returned; use `with typecheck():` where it is driven"
            )

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(_F, checked)

    @contextlib.contextmanager
    def _block(self) -> Iterator[Findings]:
        added = tuple(self._observers())
        outer = current_scope()
        scope = self._scope(outer, added)
        assert scope.session is not None
        error, has_own_findings = None, outer.session is None or self._on_error is not None
        with while_checking.applied(), module_events_for(added), enter(scope):
            load_integrations()
            if not is_checking(outer):
                unseen.end()
            try:
                with unchecked(scope):
                    for observer in added:
                        observer.on_enter()
                with enter(_with_default_mesh(scope)), live_mode():
                    yield scope.session.findings
                    if has_own_findings:
                        with unchecked(scope):
                            settle_debts(scope)
            except BaseException as raised:
                error = raised
                raise
            finally:
                if not is_checking(outer):
                    unseen.begin()
                if outer.session is None:
                    with unchecked(scope):
                        account_unstepped(scope)
                if has_own_findings:
                    with unchecked(scope):
                        drop_debts(scope)
                    scope.session.findings._add_missing_targets(missing)
                if outer.session is not None and self._on_error is not None:
                    outer.session.findings._add_summary_of(scope.session.findings)
                with unchecked(scope):
                    for observer in added:
                        observer.on_exit(error)

    def _scope(self, outer: Scope, observers: tuple[Observer, ...]) -> Scope:
        enclosing = cast("CheckingSession | None", outer.session)
        base = enclosing or CheckingSession()
        session = base.with_observers(base.observers + observers)
        is_outermost = enclosing is None or enclosing.ambient
        if self._on_error is not None:
            session.on_error, session.findings = self._on_error, Findings()
            session.findings._is_one_rank_of_many = self._ambient
        if self._backward is not None:
            session.check_backward = self._backward
        session.ambient = self._ambient
        session.keeps_verdict |= self._on_error is not None or bool(observers)
        strict = (is_outermost or outer.strict) if self._strict is None else self._strict
        local = (enclosing is None or outer.local) if self._local is None else self._local
        return outer.replace(session=session, paused=False, strict=strict, local=local)


def _with_default_mesh(scope: Scope) -> Scope:
    if scope.mesh is None:
        for observer in session_of(scope).listeners("default_mesh"):
            if mesh := observer.default_mesh():
                return scope.replace(mesh=mesh)
    return scope


class SpmdTypeMode(Checking["SpmdTypeMode"]):
    """`typecheck` as a class: `with` gives the instance."""

    def __enter__(self) -> SpmdTypeMode:
        super().__enter__()
        return self


def typecheck(strict_mode: StrictMode | None = None, local: bool | None = None) -> Checking:
    """The form that PyTorch imports. Users have `spmd_types.typecheck`, which takes more."""
    return Checking(strict_mode, local)
