"""Judging a parameter when it is updated: by an optimizer, by an integration or by hand."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.diagnostics.locations import Location
from ..._core.diagnostics.verdict import Doubt, ParameterVerdict, Standing, WantOfTypes, hidden_by
from ..._core.mesh_axis import MeshAxis, axis_label, spans_world
from ..._core.tensor_type import Content, TensorType
from ..._runtime.mesh.axes import axes_of_mesh
from ..._runtime.scope import Phase, Scope
from ..._runtime.tags import is_dtensor
from ..._torch.frames import own_code_location
from ..events import Update
from . import doubts
from .gaps import Gaps, first_doubt
from .names import name_for
from .trails import Trail, trail_of, trails_under

if TYPE_CHECKING:
    from ..session import CheckingSession

Axes = frozenset[MeshAxis]
NO_AXES: Final[Axes] = frozenset()
# Any other gap may be only the echo of an error.
_NEVER_AN_ECHO: Final = (doubts.UNSEEN_FORWARD, doubts.UNSEEN_BACKWARD, doubts.BACKWARD_OFF)
_NOT_AGAIN: Final = "a later update is not followed in full, for tensors from unchecked steps"


def _session(scope: Scope) -> CheckingSession:
    """`session_of`, whose module imports this one by way of the mode."""
    return cast("CheckingSession", scope.session)


@functools.lru_cache(maxsize=4096)
def certain_axes(typ: TensorType | None, *, relying: bool = False) -> Axes:
    """Strict mode is `relying` on guesses, which it then holds the program to."""
    if typ is None or typ.content is Content.OPAQUE:
        return NO_AXES
    return frozenset(typ.axes) if relying else frozenset(typ.axes) - typ.loose


def placed_axes(tensor: Any) -> Axes:
    """Those on which DTensor keeps a tensor and its gradient right."""
    if not is_dtensor(tensor) or tensor.device_mesh.get_coordinate() is None:
        return NO_AXES
    return frozenset(axes_of_mesh(tensor.device_mesh))


def account(
    scope: Scope,
    tensor: Tensor,
    own: Axes,
    given: Axes,
    *,
    code: str | None = None,
    trail: Trail | None = None,
) -> None:
    """`tensor` is being updated. It is typed on `own`, and what it is updated with on `given`."""
    session, trail = _session(scope), trail or trail_of(tensor)
    ledger = session.ledger
    gaps = trail.gaps if trail.is_reached else ledger.in_step
    is_of_unchecked_step = session.has_returned and not (ledger.passes_since_return or code)
    trail.is_spent = ledger.has_updated = True
    if not session.keeps_verdict or is_of_unchecked_step:
        return
    if ledger.stage_axes and session.findings._handed_on is None:
        session.findings._handed_on = _handed_on(scope, trail)
    code = code or next((gap.code for gap in gaps if gap.code), None)
    if code is not None:
        _enter(scope, tensor, trail, Standing.WRONG, code=code)
    elif doubt := ledger.blind_spot or _own_doubt(scope, trail, own, gaps):
        _enter(scope, tensor, trail, Standing.UNKNOWN, doubt)
    elif code := ledger.stray_error:
        _enter(scope, tensor, trail, Standing.UNKNOWN, hidden_by(code), code)
    elif doubt := _lost_types(scope, trail, given, gaps):
        code = ledger.error
        _enter(scope, tensor, trail, Standing.UNKNOWN, hidden_by(code) if code else doubt, code)
    else:
        _enter(scope, tensor, trail, Standing.VERIFIED)


def _handed_on(scope: Scope, trail: Trail) -> ParameterVerdict | None:
    """What the gradient that this stage sends back makes of the other stages' parameters."""
    gaps = _session(scope).ledger.handed_on
    code = next((gap.code for gap in gaps if gap.code), None)
    doubt = hidden_by(code) if code else _doubt_on_the_way(scope, trail, gaps)
    return doubt and ParameterVerdict("", Standing.UNKNOWN, doubt, code)


def account_unknown(scope: Scope, tensor: Tensor, doubt: Doubt, trail: Trail | None = None) -> None:
    """It was updated, and that was not followed."""
    trail = trail or trail_of(tensor)
    trail.is_spent = _session(scope).ledger.has_updated = True
    if _session(scope).keeps_verdict:
        _enter(scope, tensor, trail, Standing.UNKNOWN, doubt)


def account_idle(scope: Scope, tensor: Tensor, doubt: Doubt) -> None:
    """It was not updated. That is its verdict only if it never is."""
    session, trail = _session(scope), trail_of(tensor)
    doubt = session.ledger.blind_spot or doubt
    if session.keeps_verdict and tensor.numel():  # Another rank may hold all of a sharded one.
        where = doubt.location or own_code_location()
        name = name_for(trail, session.ledger, _stand_in(tensor, where))
        verdict = ParameterVerdict(name, Standing.UNKNOWN, doubt._replace(location=where))
        session.findings._idle.setdefault(trail.serial, verdict)


def _enter(
    scope: Scope,
    tensor: Tensor,
    trail: Trail,
    standing: Standing,
    doubt: Doubt | None = None,
    code: str | None = None,
) -> None:
    session = _session(scope)
    if doubt is not None and doubt.location is None:
        doubt = doubt._replace(location=own_code_location())
    name = trail.name or name_for(trail, session.ledger, _stand_in(tensor, own_code_location()))
    verdict = ParameterVerdict(name, standing, doubt, code)
    may_be_of_absence = isinstance(doubt, WantOfTypes) and session.has_returned
    if may_be_of_absence and (earlier := session.findings._updated.get(trail.serial)):
        session.unverified(_NOT_AGAIN)
        verdict = earlier
    session.updated(scope, Update(tensor, trail.serial, verdict))


def _stand_in(tensor: Tensor, where: Location | None) -> str:
    return f"the tensor of shape {list(tensor.shape)}" + (f" at {where}" if where else "")


def _missing(scope: Scope, known: Iterable[MeshAxis]) -> list[str] | None:
    """The names of the job's axes that `known` leaves out, if it has names. None if it has all."""
    session = _session(scope)
    axes = NO_AXES.union(known, session.ledger.stage_axes)
    if spans_world(axes, _world_size(scope, axes)):
        return None
    lacking = (axis for axis in scope.mesh_axes if not any(axis <= other for other in axes))
    return [axis_label(axis) for axis in lacking]


def _world_size(scope: Scope, axes: Collection[MeshAxis]) -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    factors = (factor for axis in (*scope.mesh_axes, *axes) for factor in axis._factors)
    return max((size * stride for size, stride in factors), default=1)


def _own_doubt(scope: Scope, trail: Trail, own: Axes, gaps: Gaps) -> Doubt | None:
    """One that would remain if every error were fixed."""
    if _world_size(scope, own) == 1:
        return doubts.ONE_RANK
    if (missing := _missing(scope, own)) is not None:
        session = _session(scope)
        is_wrapping = any(
            axis.size() > 1 for axis in session.wrapped_axes - session.ledger.stage_axes
        )
        is_left_out = is_wrapping and trail.is_reached and trail.reduced_over is None
        return doubts.untyped_parameter(missing, is_left_out)
    doubt = first_doubt(gaps)
    is_certain = doubt and doubt._replace(location=None) in _NEVER_AN_ECHO
    return doubt if is_certain or not _session(scope).ledger.error else None


def _lost_types(scope: Scope, trail: Trail, given: Axes, gaps: Gaps) -> Doubt | None:
    missing = _missing(scope, given)
    in_update = None if missing is None else doubts.untyped_gradient(missing)
    return _doubt_on_the_way(scope, trail, gaps) or in_update


def _doubt_on_the_way(scope: Scope, trail: Trail, gaps: Gaps) -> Doubt | None:
    if doubt := first_doubt(gaps):
        return doubt
    # Whatever the types of a local op's operands, averaging gives the gradient of the mean loss.
    reduced = [trail.reduced_over] if trail.reduced_over else []
    is_stage = any(axis.size() > 1 for axis in _session(scope).ledger.stage_axes)
    for gap, (_, location) in sorted(gaps.items(), key=lambda x: (not x[1].location, x[1].order)):
        if is_stage and gap.doubt is doubts.UNTYPED_SEED:  # The stage that sent it answers for it.
            continue
        if (missing := _missing(scope, (*(gap.known or ()), *reduced))) is not None:
            return (gap.doubt or doubts.untyped_value(missing))._replace(location=location)
    return None


def note_write(
    scope: Scope,
    target: Tensor,
    own: TensorType | None,
    value: TensorType | None,
    is_refused: bool = False,
) -> None:
    """`target`, of type `own`, is given values of type `value`. It may be an update by hand."""
    if scope.phase is Phase.FORWARD or scope.phase is Phase.REPLAYED:
        return
    code = _session(scope).ledger.error if is_refused else None
    for trail in trails_under(target):
        placed = placed_axes(target)
        given = placed | certain_axes(own if value and value.is_zero else value)
        if trail.is_held and code is None:
            trail.written_on = given if trail.written_on is None else trail.written_on & given
        elif trail.is_held or trail.is_reached:
            account(scope, target, placed | certain_axes(own), given, code=code, trail=trail)


def note_versions(scope: Scope, leaves: Iterable[Tensor]) -> None:
    """A parameter that changed between two passes, with no update seen, had an unseen one."""
    token = _session(scope).ledger.token
    for leaf in leaves:
        trail = trail_of(leaf)
        before, trail.seen = trail.seen, (token, leaf._version)
        is_unaccounted = trail.is_parameter and not (trail.is_held or trail.is_spent)
        if is_unaccounted and before and before[0] is token and before != trail.seen:
            account_unknown(scope, leaf, doubts.UNSEEN_UPDATE)


def held_by(scope: Scope, optimizer: torch.optim.Optimizer) -> Sequence[Tensor]:
    """The parameters that it trains. From now on, only its steps count as their updates."""
    held = [p for p in _parameters_of(optimizer) if p.requires_grad or p.grad is not None]
    for parameter in held:
        trail = trail_of(parameter)
        trail.is_held, trail.seen = True, (_session(scope).ledger.token, 0)
    return held


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def account_unstepped(scope: Scope, doubt: Doubt = doubts.NO_STEP) -> None:
    """When a run ends, or checking leaves."""
    ledger = _session(scope).ledger
    optimizers, ledger.unstepped, ledger.searched_in = ledger.unstepped.values(), {}, None
    held = [(where, p) for optimizer, where in optimizers for p in held_by(scope, optimizer)]
    for where, parameter in held:
        account_idle(scope, parameter, doubt._replace(location=where))
