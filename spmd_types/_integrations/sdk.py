"""All that an integration may use of the engine, by purpose. `_core` and `_torch` are free to use.

A training framework needs the first five groups. The last is for transforms such as `vmap`.
"""

from __future__ import annotations

import contextlib
import copy
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Final, TypeVar

from torch import Tensor

from .._checker.autograd.backward import note_wrapped
from .._checker.autograd.function_backward import check_backward_now
from .._checker.autograd.function_call import FunctionCall
from .._checker.autograd.function_rules import (
    Rule,
    as_identity,
    as_local,
    by_following,
    by_hook,
    rule_for,
)
from .._checker.autograd.gradients import accumulated, current_gradient, stamp_gradient
from .._checker.autograd.optimizers import check_update, hold_back
from .._checker.errors import refuse, unreduced_gradient
from .._checker.events import Collective, ModuleCall, Observer
from .._checker.loader import observe_every_run
from .._checker.memory.write_rules import commit, written_type
from .._checker.mode import live_mode, mode_is_live, mode_removed, unchecked
from .._checker.modules import module_events_for
from .._checker.operands import fresh_alias, is_verified, on_mesh, read, relied_on
from .._checker.ops.check import as_ordinary_op
from .._checker.ops.plan import Plan, infer, infer_sharded, operands_of
from .._checker.routes import Handler, handles, route_for, routes
from .._checker.schedule.boundaries import around_updates, as_one_update
from .._checker.session import session_of
from .._checker.verdict import doubts, gaps
from .._checker.verdict.trails import stands_for
from .._checker.verdict.updates import certain_axes
from .._core.axis_types import AxisType, V
from .._core.diagnostics.errors import Conflict
from .._core.mesh_axis import MeshAxis
from .._core.tensor_type import EMPTY, UNKNOWN, TensorType
from .._ops import BoundCall
from .._runtime import memory
from .._runtime.annotations.dtensor import dtensor_placement_to_spmd_type
from .._runtime.annotations.modules import annotation_in
from .._runtime.annotations.tensors import assert_local_type_like, declare, relabel
from .._runtime.control import is_checking
from .._runtime.functions import rules
from .._runtime.memory import (
    holds_gradient,
    is_parameter,
    note_version,
    record_write,
    stamp,
    type_of,
    written_unseen,
)
from .._runtime.mesh.axes import axes_of_mesh, axis_of_group
from .._runtime.naming import describe
from .._runtime.scope import Phase, Scope, current_scope, enter, fail, unverified
from .._runtime.tags import Origin, Transient, clear_tags, is_dtensor, origin_of, own_type
from .._runtime.tracebacks import api_boundary
from .._torch.arguments import tensors_in
from .._torch.patching import Original, note_missing, while_checking

_F = TypeVar("_F", bound=Callable[..., Any])
_O = TypeVar("_O", bound=Observer)

# fmt: off
__all__ = [  # noqa: RUF022
    # Attaching to a library, and hearing of a run.
    "Integration", "Original", "pytorch", "Observer", "Collective", "ModuleCall", "observing",
    # The state of checking, and findings.
    "Scope", "Phase", "current_scope", "enter", "is_checking", "is_typing", "in_command",
    "unchecked", "run_unchecked", "live_mode", "refuse", "unverified", "api_boundary",
    # The types of tensors.
    "own_type", "type_of", "read", "relied_on", "is_dtensor", "axis_of_group", "Origin",
    "axes_of_mesh",
    "stamp", "record_write", "clear_tags", "carry_types", "assume", "assume_sharded",
    # Parameters and gradients.
    "allow_own_loss",
    "claim_axes", "note_wrapped", "hold_back", "annotation_in", "origin_of", "stamp_parameter",
    "is_parameter", "holds_gradient", "current_gradient", "accumulated", "stamp_gradient",
    "stands_for", "note_stages", "own_accounting", "not_followed",
    "check_update", "unreduced_gradient", "note_version", "written_unseen",
    # Rules for autograd Functions, and the annotations in which a user would write one.
    "FunctionCall", "as_identity", "as_local", "by_following",
    "rules", "declare", "assert_local_type_like", "dtensor_placement_to_spmd_type",
    # Transforms, which run a body in their own way.
    "as_ordinary_op", "operands_of", "infer", "infer_sharded", "seen_on_mesh",
    "typed_outputs", "carry_type", "fresh_alias", "written_by", "check_write", "forget_write",
    "check_backward_now", "with_own_losses", "observers_in", "mode_removed", "Transient",
    "describe", "fail",
]
# fmt: on


# Attaching to a library, and hearing of a run.


class Integration:
    """One library. Its parts are named by paths under `package`: `module` or `module:name`.

    A part that is missing is listed in every summary, unless it is `optional`: one that only some
    of the tested versions have. Patches are in force while any thread is checking.
    """

    def __init__(self, package: str, *, tested_with: str) -> None:
        self._package, self._tested_with = package, tested_with

    def find(self, path: str, *, optional: bool = False) -> Any:
        """The part, or None if it is missing."""
        module, _, name = path.partition(":")
        try:
            return pkgutil.resolve_name(f"{self._package}.{module}".rstrip(".") + f":{name}")
        except (ImportError, AttributeError):
            if not optional:
                note_missing(self._package, name or module, self._tested_with)
            return None

    def find_class(self, path: str) -> Any:
        """For `isinstance`. Nothing is an instance of a class that is missing."""
        return self.find(path) or type("Missing", (), {})

    def patch(self, path: str, *names: str, optional: bool = False) -> Callable[[_F], _F]:
        """Decorate `wrapper(original, *args, **kwargs)`, to stand for functions or methods."""
        owner, present = self._members(path, names, optional)
        return while_checking.wrap(owner, *present)

    def replace(self, path: str, name: str, make: Callable[[Any], Any]) -> None:
        """Have an attribute be `make(what it was)`."""
        owner, present = self._members(path, [name], optional=False)
        if present:
            while_checking.replace(owner, name, make)

    def trust(self, path: str, *names: str, optional: bool = False) -> None:
        """Have these, which are the library's bookkeeping, run unchecked."""
        self.patch(path, *names, optional=optional)(run_unchecked)

    def updates(self, path: str, *names: str) -> None:
        """Each call of these methods is one update. Checking neither leaves nor returns inside."""
        owner, present = self._members(path, names, optional=False)
        around_updates.wrap(owner, *present)(as_one_update)

    def handles(self, *paths: str) -> Callable[[Handler], Handler]:
        """Decorate `handler(scope, op, args, kwargs)`, to make and type the calls of these ops."""
        return handles(*filter(None, map(self.find, paths)))

    def rule_for(self, module: str, *classes: str) -> Callable[[Rule], Rule]:
        """Decorate what applies and types these autograd Functions. A user's own rule wins."""
        return rule_for(*(f"{self._package}.{module}.{name}" for name in classes))

    def declares(self, module: str, *classes: str) -> Callable[[_F], _F]:
        """Decorate what serves as the `spmd_typecheck` of these autograd Functions."""

        def register(hook: _F) -> _F:
            @self.rule_for(module, *classes)
            def rule(call: FunctionCall) -> Any:
                name, forward = call.cls.__name__, call.cls.forward
                declarer = SimpleNamespace(__name__=name, forward=forward, spmd_typecheck=hook)
                return by_hook(call, declarer)

            return hook

        return register

    def observe(self, observer: Observer) -> None:
        """Have `observer` hear every run, before the run's own. It is never entered or left."""
        observe_every_run(observer)

    def after_checking(self, forget: Callable[[], object]) -> None:
        """Call `forget` whenever the last thread stops checking."""
        while_checking.add(lambda: forget)

    def _members(self, path: str, names: Sequence[str], optional: bool) -> tuple[Any, list[str]]:
        owner = self.find(path, optional=optional)
        if owner is None:
            return None, []
        present = [name for name in names if hasattr(owner, name)]
        for name in () if optional else (name for name in names if name not in present):
            note_missing(self._package, f"{path.rpartition(':')[2]}.{name}", self._tested_with)
        return owner, present


pytorch: Final = Integration("torch", tested_with="2.11, 2.13 and 2.14")


@contextlib.contextmanager
def observing(
    scope: Scope, observer: Observer, *, keeping: tuple[type[Observer], ...] = (Observer,)
) -> Iterator[None]:
    """Enter `scope` with one more observer. Of the enclosing blocks', some kinds may be kept."""
    session = session_of(scope).with_observers([*observers_in(scope, keeping), observer])
    with module_events_for([observer]), enter(scope.replace(session=session)):
        yield


# The state of checking.


def is_typing(scope: Scope) -> bool:
    """Whether an op that is called here would be typed. It would not be inside another op."""
    return scope.memo is not None and is_checking(scope) and mode_is_live()


def in_command(scope: Scope) -> bool:
    """Whether a command turned checking on, and the script has not."""
    return scope.session is not None and session_of(scope).ambient


def run_unchecked(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Observers still hear of its collectives."""
    scope = current_scope()
    if scope.session is None:
        return original(*args, **kwargs)
    with unchecked(scope, observed=True):
        return original(*args, **kwargs)


# The types of tensors.


def carry_types(before: Any, after: Any) -> None:
    """Give the tensors of `before`, which were moved or cast unchecked, their types back."""
    for old, new in zip(tensors_in(before), tensors_in(after), strict=False):
        if own_type(new) is None and (typ := read(old)) is not None:
            stamp(new, typ)


def assume(
    tensor: Tensor, axes: Sequence[MeshAxis], kind: AxisType, what: str, *, loose: bool = False
) -> None:
    """Type `tensor` on those of `axes` on which the program has not."""
    before = type_of(tensor)
    typ = (before or EMPTY).firm()
    free = [
        axis
        for axis in axes
        if (axis in typ.loose and not loose) or all(map(axis.isorthogonal, typ.axes))
    ]
    if free and not is_dtensor(tensor):
        typ = typ.with_axes(dict.fromkeys(free, kind))
        relabel(tensor, before, typ.replace(loose={*typ.loose, *free}) if loose else typ, what)


def assume_sharded(tensor: Tensor, axis: MeshAxis, dim: int, what: str) -> None:
    """Make `axis` the innermost that shards `dim`, if `tensor` is typed on it."""
    typ = own_type(tensor)
    if typ is not None and axis in typ.axes:
        spec = list(typ.spec or ((),) * tensor.ndim)
        spec[dim] = (*(other for other in spec[dim] if other is not axis), axis)
        relabel(tensor, typ, typ.replace(spec=tuple(spec)), what)


# Parameters and gradients.


def allow_own_loss(scope: Scope, axis: MeshAxis) -> None:
    """Let each rank of `axis` start backward from a loss of its own."""
    session_of(scope).reduced_axes.add(axis)


def claim_axes(scope: Scope, axis: MeshAxis, values: Any) -> tuple[MeshAxis, ...]:
    """Allow a loss for each rank of `axis`, and return the axes that the program calls it by.

    Without a mesh, those are the ones on which some of `values` are typed.
    """
    session_of(scope).reduced_axes.add(axis)
    session_of(scope).wrapped_axes.add(axis)
    spoken: Iterable[MeshAxis] = scope.mesh_axes
    if scope.mesh is None:
        spoken = dict.fromkeys(a for x in tensors_in(values) for a in (own_type(x) or EMPTY).axes)
        if not spoken and in_command(scope) and axis.size() > 1:
            return (axis,)  # A command checks even a script that declares nothing.
    return tuple(part for part in spoken if part <= axis)


def note_stages(scope: Scope, group: Any) -> None:
    """The ranks of `group` are pipeline stages, each with parameters of its own."""
    session = session_of(scope)
    session.ledger.stage_axes.add(axis_of_group(group))
    session.findings._stage = group.rank()


@contextlib.contextmanager
def own_accounting(scope: Scope) -> Iterator[None]:
    """The steps in this block are of master copies. `check_update` has judged the model's own."""
    ledger = session_of(scope).ledger
    before, ledger.is_delegated = ledger.is_delegated, True
    try:
        yield
    finally:
        ledger.is_delegated = before


def not_followed(outputs: Iterable[Tensor], what: str) -> None:
    """No parameter whose gradient passes through these results of `what` is verified."""
    gaps.mark(outputs, gaps.Gap(doubts.not_followed(what)))


def stamp_parameter(parameter: Tensor, typ: TensorType, origin: Origin | None = None) -> None:
    """`stamp`, and hold writes through its aliases to `typ` too."""
    stamp(parameter, typ, origin)
    memory.pin(parameter, typ)


# Transforms.


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    invocation = (routes.get(func) or route_for(func)).invocation
    targets = tensors_in((args[:1] if invocation.inplace else (), kwargs.get("out")))
    return targets + (
        BoundCall(invocation.op, args, kwargs).written() if invocation.op.writes else []
    )


def check_write(scope: Scope, op: str, target: Tensor, value: TensorType) -> None:
    """Record, or refuse, that `op` updates `target` in place to `value`."""
    try:
        commit(target, written_type(scope, target, read(target), value, replaces=False))
    except Conflict as conflict:
        refuse(scope, conflict, op, [target])


def forget_write(target: Tensor) -> bool:
    """A write that was recorded may not have been made. Returns whether a type was lost."""
    typ = type_of(target)
    if typ is None or is_parameter(target):
        return False
    commit(target, typ.without_axes(axis for axis in typ.axes if typ.known(axis) is not V))
    return True


def seen_on_mesh(scope: Scope, tensor: Tensor) -> TensorType | None:
    """The type of `tensor`, on the current mesh if it fits. If not, its first use will say so."""
    typ = read(tensor)
    try:
        return typ and on_mesh(scope, typ)
    except Conflict:
        return typ


def typed_outputs(
    scope: Scope, op: str, outputs: Sequence[Tensor], types: Sequence[TensorType | None]
) -> list[Tensor]:
    """The outputs of an op that ran unchecked, with `types`. The op is counted."""

    def typed(output: Tensor, typ: TensorType | None) -> Tensor:
        if typ is None or typ is own_type(output):
            return output
        origin = Origin(f"returned by `{op}`")
        if own_type(output) is not None:  # An input, handed back.
            return fresh_alias(output, typ, origin)
        stamp(output, typ, origin)
        if typ.is_zero:
            note_version(output)
        return output

    with mode_removed():
        results = [typed(output, typ) for output, typ in zip(outputs, types, strict=True)]
    first = next(iter(types), None) or UNKNOWN
    session_of(scope).count(scope, Plan((first,), verified=is_verified(scope, first)))
    if not is_verified(scope, first):
        gaps.mark(results, gaps.Gap(known=certain_axes(first, relying=scope.strict)))
    return results


def carry_type(source: Tensor, wrapper: Tensor, typ: TensorType | None) -> None:
    """Give `typ` to a tensor that stands for `source`, over the same memory."""
    if typ is not None:
        stamp(wrapper, typ, origin_of(source))
        if is_parameter(source):
            memory.keep_pinned(source)


def observers_in(scope: Scope, kinds: type[_O] | tuple[type[_O], ...]) -> list[_O]:
    return [each for each in session_of(scope).observers if isinstance(each, kinds)]


def with_own_losses(scope: Scope, axes: Iterable[MeshAxis]) -> Scope:
    """A variant of `scope` in which each rank of `axes` may start backward from its own loss."""
    session = copy.copy(session_of(scope))
    session.reduced_axes = session.reduced_axes.union(axes)
    return scope.replace(session=session)
