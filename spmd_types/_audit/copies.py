"""Noting, on one rank, how each trained parameter starts and ends. `parting.py` compares them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor

from .._checker.autograd.backward import BackwardPass
from .._checker.events import Collective, Observer, Update
from .._checker.session import session_of
from .._checker.verdict.trails import known_trail, local_part, trail_of
from .._compare.fingerprints import Fingerprint, Reading, can_fingerprint, fingerprint, read
from .._core.axis_types import I, R
from .._core.diagnostics.findings import Findings
from .._core.diagnostics.locations import Location
from .._core.distributed_calls import Kind
from .._core.mesh_axis import axis_label
from .._core.tensor_type import EMPTY
from .._runtime.memory import region_of
from .._runtime.mesh.axes import ranks_along
from .._runtime.scope import Phase, current_scope
from .._runtime.tags import is_dtensor, own_type
from .._torch.frames import CALLER, own_code_location
from .._torch.meshes import ranks_on_dim
from .._torch.private import AccumulateGrad, in_backward, running_node
from .._torch.streams import is_capturing
from .settings import Audit

Ranks = tuple[int, ...]
_ROUTING: Final = (Kind.SEND, Kind.RECV, Kind.ALL_TO_ALL)


@dataclass
class Course:
    """One parameter on one rank."""

    is_scalar: bool
    first: Reading | None = None
    last: Reading | None = None
    last_used: Reading | None = None
    """As the last backward pass found it."""
    updates: int = 0
    location: Location | None = None
    """Of its last update."""
    copied_over: dict[Ranks, str] = field(default_factory=dict)
    """The groups on which its type says that it is equal, with the names of their axes."""
    sharded_over: list[Ranks] = field(default_factory=list)
    is_rewritten: bool = False
    """Whether more than its updates changes it, as a gather or an average of weights does."""
    is_updated_in_part: bool = False


@dataclass
class Courses:
    by_name: dict[str, Course] = field(default_factory=dict)
    stage: int = 0
    routing: set[Ranks] = field(default_factory=set)
    """Groups within which the program sends tensors to chosen ranks: to stages, or to experts."""
    splitting: set[Ranks] = field(default_factory=set)
    """Groups whose collectives autograd sees, as those of tensor parallelism are."""
    steps_before: int | None = None
    """If checking has left, how many steps had been made when the parameters were last read."""


class CopyWatcher(Observer):
    """It holds the tensors of one step, which may be out of the program's scope when it ends."""

    follows_later_steps = True

    def __init__(self, settings: Audit) -> None:
        self._settings, self._courses, self._findings = settings, Courses(), Findings()
        self._followed: dict[int, Course] = {}
        self._leaves: dict[int, Tensor] = {}
        """What backward has reached. Any other tensor, as a master copy is, may be a shard."""
        self._first: dict[int, Fingerprint | None] = {}
        self._due: dict[int, Tensor] = {}
        """Those that have been updated since they were last read."""
        self._counted: set[int] = set()
        self._updated: dict[int, Fingerprint | None] = {}
        """Each just after its last update."""
        self._has_left = self._has_given_up = False

    def result(self) -> Courses:
        names = self._findings._parameters()
        by_name = {names[key].name: each for key, each in self._followed.items() if key in names}
        return dataclasses.replace(self._courses, by_name=by_name, stage=self._findings._stage)

    def on_enter(self) -> None:
        self._findings = session_of(current_scope()).findings

    def on_leave(self) -> None:
        self._has_left = True

    def after_leaving(self) -> None:
        self._counted.clear()
        self._settle(is_used=True, is_last=True)
        self._leaves, self._first = {}, {}

    def on_return(self) -> None:
        schedule = session_of(current_scope()).schedule
        self._has_given_up = schedule is not None and not schedule.are_ranks_in_step

    def on_exit(self, error: BaseException | None) -> None:
        if error is None:
            self._settle(is_used=False, is_last=True)
        self._leaves, self._due = {}, {}

    def before_backward(self, roots: Sequence[Any]) -> None:
        if self._has_given_up:
            return
        if not in_backward():
            self._settle(is_used=True)
            self._counted.clear()
            # Two losses may each have their backward before either has its step.
            self._leaves = {k: x for k, x in self._leaves.items() if _awaits_update(x)}
            self._first = {k: x for k, x in self._first.items() if k in self._leaves}
        for node in BackwardPass(roots).accumulators if dist.is_initialized() else ():
            if not _is_flat_shard(leaf := node.variable):
                key = trail_of(leaf).serial
                self._leaves[key] = leaf
                if key not in self._followed and key not in self._first:
                    self._first[key] = self._fingerprint(leaf)

    def on_update(self, update: Update) -> None:
        key, is_itself = update.key, known_trail(update.tensor) is not None
        if key not in self._followed and key in self._leaves and dist.is_initialized():
            leaf = update.tensor if is_itself else self._leaves[key]
            self._followed[key] = _new_course(leaf, *_read([self._first.get(key)]))
        held = update.tensor if is_itself else self._leaves.get(key)
        if held is None or self._has_given_up or (course := self._followed.get(key)) is None:
            return
        course.updates += key not in self._counted
        self._counted.add(key)
        course.location = own_code_location()
        self._due[key] = held
        if not is_itself:
            written, own = (region_of(local_part(each)) for each in (update.tensor, held))
            course.is_updated_in_part |= not written.contains(own)
        if not trail_of(held).is_held:
            self._note_updated(key)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if (trail := known_trail(parameter)) and trail.serial in self._due:
                self._note_updated(trail.serial)

    def _note_updated(self, key: int) -> None:
        if self._is_sampled(key):
            self._updated[key] = self._fingerprint(self._due[key])

    def _is_sampled(self, key: int) -> bool:
        return (self._followed[key].updates - 1) % self._settings.every == 0

    def before_collective(self, collective: Collective) -> None:
        if collective.kind in _ROUTING:
            self._courses.routing.add(_ranks_of(collective.group))
        elif _is_in_autograd(collective) and not CALLER.is_pytorchs_collective:
            self._courses.splitting.add(_ranks_of(collective.group))

    def before_capture(self) -> None:
        self._settle(is_used=True)

    def after_replay(self) -> None:
        self._updated.clear()  # It may have updated them again.

    def _settle(self, *, is_used: bool, is_last: bool = False) -> None:
        if is_capturing():
            return
        keys = [key for key in self._due if self._is_sampled(key) or is_last]
        if keys and self._has_left and (schedule := session_of(current_scope()).schedule):
            self._courses.steps_before = schedule.done
        now = _read([self._fingerprint(self._due.pop(key)) for key in keys])
        then = _read([self._updated.pop(key, None) for key in keys])
        for key, reading, updated in zip(keys, now, then, strict=True):
            course = self._followed[key]
            course.last, course.last_used = reading, reading if is_used else course.last_used
            course.is_rewritten |= updated is not None and updated != reading

    def _fingerprint(self, tensor: Tensor) -> Fingerprint | None:
        local, exact = local_part(tensor), not self._settings.tolerance
        return fingerprint(local, exact=exact) if can_fingerprint(local) else None


def _read(fingerprints: Sequence[Fingerprint | None]) -> list[Reading | None]:
    if is_capturing():
        return [None] * len(fingerprints)
    readings = iter(read([each for each in fingerprints if each is not None]))
    return [None if each is None else next(readings) for each in fingerprints]


def _new_course(leaf: Any, first: Reading | None) -> Course:
    course, rank = Course(leaf.ndim == 0, first), dist.get_rank()
    groups: list[tuple[Sequence[int], str, bool]] = []
    if is_dtensor(leaf):
        mesh = leaf.device_mesh
        for dim, placement in enumerate(leaf.placements):
            name = mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else f"mesh dim {dim}"
            groups.append((ranks_on_dim(mesh, dim, rank), name, placement.is_replicate()))
    for axis, kind in (own_type(local_part(leaf)) or EMPTY).firm().certain().axes.items():
        ranks = ranks_along(axis, rank, dist.get_world_size())
        groups.append((ranks, axis_label(axis), kind in (R, I)))
    for members, name, is_copied in groups:
        if is_copied:
            course.copied_over[tuple(sorted(members))] = name
        else:
            course.sharded_over.append(tuple(sorted(members)))
    return course


def _awaits_update(leaf: Tensor) -> bool:
    trail = trail_of(leaf)
    return trail.is_parameter and not trail.is_spent


def _is_flat_shard(leaf: Tensor) -> bool:
    """FSDP1 has one tensor be the whole in backward, and a shard at the update."""
    return hasattr(leaf, "_is_flat_param") or hasattr(leaf, "_fsdp_flattened")


def _ranks_of(group: Any) -> Ranks:
    return tuple(sorted(dist.get_process_group_ranks(group)))


def _is_in_autograd(collective: Collective) -> bool:
    """A sum of the loss, for the log, splits nothing."""
    if current_scope().phase is Phase.FORWARD:
        return True
    if in_backward():  # A leaf's own hooks reduce its gradient.
        return running_node() is not None and type(running_node()) is not AccumulateGrad
    return any(each.requires_grad and each.numel() > 1 for each in collective.inputs)
