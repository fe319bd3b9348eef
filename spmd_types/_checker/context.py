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
from .._torch.patching import missing
from .events import Observer
from .memory.owners import drop_debts, settle_debts
from .mode import live_mode, unchecked
from .presence import Presence
from .schedule.schedule import Schedule, Timetable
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
        timetable: Timetable | None = None,
    ) -> None:
        """`observers` is called on each entry. An `ambient` block is a command's own."""
        _require_choice("strict_mode", strict_mode, get_args(StrictMode))
        _require_choice("local", local, (True, False))
        _require_choice("on_error", on_error, get_args(OnError))
        _require_choice("backward", backward, (True, False))
        self._strict = None if strict_mode is None else strict_mode == "strict"
        self._local, self._on_error, self._backward = local, on_error, backward
        self._observers, self._ambient = observers, ambient
        self._timetable = timetable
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
        outer = current_scope()
        enclosing = cast("CheckingSession | None", outer.session or outer.absent)
        schedule = enclosing.schedule if enclosing else self._own_schedule()
        is_away = schedule is not None and schedule.is_away
        added = () if schedule and is_away and not schedule.may_return else tuple(self._observers())
        scope = self._scope(outer, enclosing, schedule, added)
        findings, presence = session_of(scope).findings, Presence(scope, added)
        error, has_own_findings = None, enclosing is None or self._on_error is not None
        with contextlib.closing(presence), enter(scope):
            if is_away:
                scope.leave()
            else:
                presence.patch()
                if not is_checking(outer):
                    unseen.end()
            try:
                if not is_away:
                    presence.start()
                with (
                    enter(_with_default_mesh(scope)),
                    contextlib.nullcontext() if is_away else live_mode(),
                    schedule.covering(presence) if schedule else contextlib.nullcontext(),
                ):
                    yield findings
                    if has_own_findings and scope.session:
                        with unchecked(scope):
                            settle_debts(scope)
            except BaseException as raised:
                error = raised
                raise
            finally:
                if scope.session:
                    if not is_checking(outer):
                        unseen.begin()
                    with unchecked(scope):
                        if enclosing is None:
                            account_unstepped(scope)
                        if has_own_findings:
                            drop_debts(scope)
                if has_own_findings:
                    findings._add_missing_targets(missing)
                if enclosing is not None and self._on_error is not None:
                    enclosing.findings._add_summary_of(findings)
                presence.tell("on_exit", error)

    def _own_schedule(self) -> Schedule | None:
        """It goes on from one entry to the next, as when a step function is decorated."""
        if self._timetable is not None and not hasattr(self._entered, "schedule"):
            self._entered.schedule = Schedule(self._timetable)
        return getattr(self._entered, "schedule", None)

    def _scope(
        self,
        outer: Scope,
        enclosing: CheckingSession | None,
        schedule: Schedule | None,
        observers: tuple[Observer, ...],
    ) -> Scope:
        base = enclosing or CheckingSession()
        session = base.with_observers(base.observers + observers)
        is_outermost = enclosing is None or enclosing.ambient
        if self._on_error is not None:
            session.on_error, session.findings = self._on_error, Findings()
            session.findings._is_one_rank_of_many = self._ambient
        if self._backward is not None:
            session.check_backward = self._backward
        session.ambient, session.schedule = self._ambient, schedule
        if schedule and schedule.timetable.skips and session.findings._checked_steps is None:
            session.findings._checked_steps = {}
        session.keeps_verdict |= self._on_error is not None or bool(observers)
        strict = (is_outermost or outer.strict) if self._strict is None else self._strict
        strict = strict and not session.has_returned
        local = (enclosing is None or outer.local) if self._local is None else self._local
        return outer.replace(session=session, paused=False, strict=strict, local=local)


def _with_default_mesh(scope: Scope) -> Scope:
    if scope.mesh is None:
        for observer in session_of(scope.as_present()).listeners("default_mesh"):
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
