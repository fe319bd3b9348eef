"""Running an unmodified script in this process, with all of it checked."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._checker.context import Checking, StrictMode
from .._checker.events import Observer
from .._checker.schedule.schedule import Timetable
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import SpmdTypeError
from .._core.mesh import Mesh
from .._core.mesh_axis import flatten_axes
from .._runtime.mesh.current import to_mesh
from .._runtime.scope import Scope, current_scope, enter
from .._torch.patching import Original, Patches
from .interim import Interims
from .records import RankResult, ScriptSpec
from .steps import EndlessLoop, Steps, StopScript
from .undeclared import Declarations

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INTERCEPTORS = tuple(
    os.path.join(_PACKAGE, name, "")
    for name in ("_checker", "_dryrun", "_infer", "_integrations", "_script", "_torch", "_verify")
)


def run_script(
    spec: ScriptSpec, show: Callable[[str], None], tell: Callable[[RankResult], None]
) -> RankResult:
    """Run the script as `__main__`, collecting its type errors.

    `show` hears of its steps, and `tell` of what it has found so far.
    """
    named = {name: make() for name, make in spec.observers.items()}
    for observer in named.values():
        observer.show = show
    steps = None if spec.steps is None else Steps(spec.steps, show)

    declarations = Declarations(wants_types=spec.strict or not spec.local)

    def completed(result: RankResult, *, was_refused: bool = False) -> RankResult:
        result = declarations.applied_to(result, was_refused=was_refused)
        return steps.added_to(result) if steps else result

    interims = Interims(named, lambda result: tell(completed(result)))
    with interims.until_exit.applied():
        # After the others, so that they have seen the step at which it stops the script.
        observers = [declarations, *named.values(), *filter(None, [steps]), interims]
        result = _run_checked(spec, observers)
        result = completed(result, was_refused=not (result.finished or result.failure))
    observed = {name: observer.result() for name, observer in named.items()}
    return dataclasses.replace(result, observed=observed)


def _run_checked(spec: ScriptSpec, observers: Sequence[Observer]) -> RankResult:
    mode: StrictMode = "strict" if spec.strict else "permissive"
    counts = spec.check_steps, spec.check_every, spec.last_step
    checking = Checking(
        mode,
        spec.local,
        on_error="collect",
        observers=lambda: observers,
        ambient=True,
        timetable=Timetable(*counts, stop=_stop) if any(counts) else None,
    )
    raised: tuple[Diagnostic, ...] = ()
    findings = failure = None
    was_interrupted = was_stopped = False
    stops: list[StopScript] = []
    try:
        with checking as findings, _following_meshes(current_scope()):
            try:
                _run_as_main(spec)
            except StopScript as stop:
                was_stopped = True
                stops.append(stop)  # Its frames keep the script's tensors, for the report to show.
    except SpmdTypeError as error:
        raised = (error.diagnostic,)
    except SystemExit as ending:
        status = ending.code
        failure = f"exited with status {status}" if isinstance(status, int) else str(status)
    except (Exception, KeyboardInterrupt, EndlessLoop) as error:
        if findings is None:
            raise
        failure, was_interrupted = _own_traceback(error), isinstance(error, KeyboardInterrupt)
    stops.clear()
    assert findings is not None
    found = tuple(findings.diagnostics)
    known = {(each.code, each.location) for each in found}
    new = tuple(each for each in raised if (each.code, each.location) not in known)
    has_finished = not raised and failure is None
    return RankResult(
        found + new,
        findings.summary,
        failure,
        has_finished,
        was_interrupted=was_interrupted,
        stopped=was_stopped,
    )


def _stop() -> None:
    raise StopScript


def _run_as_main(spec: ScriptSpec) -> None:
    argv, path = sys.argv, list(sys.path)
    sys.argv = [spec.target, *spec.args]
    try:
        if spec.is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(spec.target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(spec.target)))
            runpy.run_path(os.path.abspath(spec.target), run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    finally:
        sys.argv, sys.path[:] = argv, path


def _own_traceback(error: BaseException) -> str:
    """As Python would have printed it, had it run the script itself."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        entry = entry.tb_next
    shown = traceback.TracebackException(type(error), error, entry)
    frames = list(shown.stack)
    # The last one stays, in case the fault is ours.
    kept = [frame for frame in frames[:-1] if not _only_passes_on(frame)] + frames[-1:]
    if len(kept) > 1 and "func(" in (kept[-1].line or "") and _only_passes_on(kept[-1]):
        kept.pop()
    if isinstance(error, EndlessLoop):
        own = [frame for frame in kept if not frame.filename.startswith(_PACKAGE)]
        return "".join([*traceback.format_list(own), str(error)])
    shown.stack = traceback.StackSummary.from_list(kept)
    return "".join(shown.format()).rstrip()


def _only_passes_on(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(_INTERCEPTORS) or "handle_torch_function" in (
        frame.name + (frame.line or "")
    )


def _following_meshes(outermost: Scope) -> contextlib.AbstractContextManager[None]:
    """Make the script's `DeviceMesh` current: the first with names, or a later, finer one."""
    world = None

    def consider(made: DeviceMesh) -> None:
        nonlocal world
        if not (made.mesh_dim_names and getattr(made, "_dim_group_names", None)):
            return
        try:
            mesh = to_mesh(made)
        except (AssertionError, RuntimeError):  # It is no regular grid, or lacks this rank.
            return
        followed = outermost.mesh
        if world is dist.group.WORLD and followed and _fineness(mesh) <= _fineness(followed):
            return
        world = dist.group.WORLD
        for scope in (current_scope(), outermost):
            if (scope.session or scope.absent) and scope.mesh is followed:
                scope.adopt_mesh(mesh)

    patches = Patches()

    @patches.wrap(DeviceMesh, "__init__", "_unflatten", "from_group")
    def make_and_follow(original: Original, *args: Any, **kwargs: Any) -> Any:
        with enter(current_scope().replace(paused=True)):
            result = original(*args, **kwargs)
        consider(args[0] if result is None else result)
        return result

    return patches.applied()


def _fineness(mesh: Mesh) -> tuple[int, int]:
    return flatten_axes(mesh.axes).size(), len(mesh.axes)
