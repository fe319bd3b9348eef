"""Which values are compared across ranks, and when."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any, Final

import torch
from torch import nn

from .._checker.modules import ModuleTree, running_module
from .._compare.fingerprints import can_fingerprint, fingerprint
from .._core.axis_types import I, R
from .._core.diagnostics.locations import Location
from .._core.mesh_axis import MeshAxis, axis_key, axis_label
from .._core.tensor_type import Content, TensorType
from .._runtime.memory import is_parameter, parts_of, type_of
from .._runtime.mesh.axes import ranks_along
from .._runtime.tags import is_dtensor, origin_of
from .._torch.meshes import ranks_on_dim
from .._torch.private import DisableTorchFunction
from .comparison import MOST_IN_A_BATCH, AxisComparison, TensorSample
from .settings import Audit
from .status import line_of, locate, user_frames
from .store import AuditStore

_SAMPLES: Final = "_spmd_samples"
_MOST_REMEMBERED: Final = 64
_CAUSES: Final = (
    "look for random generators that are out of step, and for Python numbers that depend\n"
    "on the rank, such as the `.item()` of a local norm"
)
_DECLARED: Final = "make it equal, by one seed or a broadcast, or else declare it V"
_THOROUGH: Final = ";\nAudit(thorough=True), or --thorough, finds the first op whose output differs"
_ROUNDING: Final = ";\nAudit(tolerance=X), or --tolerance X, allows for non-deterministic kernels"


class ValueSampler:
    """Parameters and buffers are looked at as late as can be, when a step has used them.

    Until then they may yet be broadcast, loaded, or gathered from a sharded update.
    """

    def __init__(
        self,
        audit_store: AuditStore,
        settings: Audit,
        thread: int,
        is_in_flight: Callable[[torch.Tensor], bool],
        unverified: Callable[[str], None],
    ) -> None:
        self.comparisons: dict[tuple[int, ...], AxisComparison] = {}
        self.steps = self._steps_before = 0
        self.takes_buffers = True
        """Not after an unchecked forward, which may have changed their types."""
        self.destroyed_groups: list[list[int]] = []
        """The block's last values are taken when it ends, which may be after the teardown."""
        self._audit_store, self._settings, self._thread = audit_store, settings, thread
        self._is_in_flight, self._unverified = is_in_flight, unverified
        self._clock = itertools.count()
        self._comparison_of: dict[MeshAxis, AxisComparison | None] = {}
        self._comparison_on: dict[tuple[Any, int], AxisComparison | None] = {}
        self._due: dict[int, tuple[torch.Tensor, TensorSample]] = {}
        self._update: tuple[int, Location | None] | None = None
        """The last update, if its results have not been looked at."""
        self._is_stale = False
        self._held: list[nn.Module] = []
        """The roots of the last step, which may be out of the program's scope when it ends."""
        self._updated: list[tuple[str, torch.Tensor]] = []
        self._modules = ModuleTree()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._variables: dict[tuple[Location, str], str | None] = {}
        self._advice = _CAUSES + _THOROUGH * (not settings.thorough)
        self._advice += _ROUNDING * (not settings.tolerance)

    @property
    def is_sampling(self) -> bool:
        return (self.steps - self._steps_before) % self._settings.every == 0

    def start_after(self, steps: int) -> None:
        """That many have been made, and not all were checked."""
        self.steps = self._steps_before = steps

    def declared(self, tensor: torch.Tensor, before: TensorType | None) -> None:
        equal = _claimed_equal(tensor)
        if _equal_axes(before).keys() - equal.keys():
            self.withdraw(tensor)
        if not (self.is_sampling and equal):
            return
        sample = self._sample_here(tensor, "the declared tensor", "", _DECLARED)
        if is_parameter(tensor):
            self._due.setdefault(id(tensor), (tensor, sample))
        elif before is None or before.content is not Content.OPAQUE:
            # It may be repeating what the checker had inferred.
            sample.advice = self._advice if equal == _equal_axes(before) else _DECLARED
            self._take(tensor, sample)

    def used(self, tensor: Any, role: str, excluding: MeshAxis | None = None) -> None:
        """`role` is such as "the input of all_reduce"."""
        if self.is_sampling and _claimed_equal(tensor, excluding):
            sample = self._sample_here(tensor, role, role, self._advice)
            sample.sources = _samples_of(tensor)[-1:]
            self._take(tensor, sample, excluding)

    def computed(self, tensor: torch.Tensor, op: str, operands: Sequence[Any]) -> None:
        if self.is_sampling and _claimed_equal(tensor):
            sample = self._sample_here(None, f"the output of `{op}`", "", self._advice)
            sample.is_evidence = not _holds_data(tensor) or not (
                tensor.requires_grad or any(map(_is_data, operands))
            )
            sample.sources = [last for operand in operands for last in _samples_of(operand)[-1:]]
            self._take(tensor, sample)

    def withdraw(self, tensor: torch.Tensor) -> None:
        """What this memory held so far was not meant to be equal yet."""
        for reference in _samples_of(tensor):
            if sample := reference():
                sample.is_withdrawn = True

    def module_called(self, module: nn.Module) -> None:
        if module in self._modules:
            return
        self._modules.add(module)
        if self.is_sampling:
            for name, tensor in _state_of(module):
                self.withdraw(tensor)
                self._expect(tensor, name)

    def backward_starts(self, roots: Sequence[Any]) -> None:
        self._settle()
        for root in roots:
            self.used(root, "the loss")
        self._is_stale, self._held = True, self._modules.roots

    def optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            if self.is_sampling and self._update is None and not self._is_stale:
                for name, tensor in _parameters_of(optimizer):
                    self._expect(tensor, name, is_named=False)

    def step_ends(self) -> None:
        """Called before the update."""
        self._settle()
        frames = user_frames(self._thread)
        if self.is_sampling:
            self._update = next(self._clock), locate(frames[0]) if frames else None
        self._is_stale, self._held = not self.is_sampling, self._modules.roots
        optimizers = list(self._optimizers.values())
        self._updated = [each for optimizer in optimizers for each in _parameters_of(optimizer)]
        self.steps += 1

    def graph_replayed(self) -> None:
        """It may have updated any parameter."""
        self._is_stale, self._held = True, self._modules.roots

    def block_ends(self) -> None:
        self._settle()
        if self._is_stale:
            self._take_state(next(self._clock), None, " at the end of the audited block")
        self._held, self._updated = [], []

    def _expect(self, tensor: torch.Tensor, name: str, is_named: bool = True) -> None:
        if id(tensor) in self._due and not is_named:
            return
        origin, known = origin_of(tensor), self._due.get(id(tensor))
        where = origin.site.location() if origin and origin.site else None
        if where is None and (frames := user_frames(self._thread)):
            where = locate(frames[0])
        order = known[1].order if known else next(self._clock)
        sample = TensorSample(order, f"first {name}", name, "", where, _DECLARED)
        if self._steps_before:
            sample.moment, sample.advice = f" after update {self._steps_before}", self._advice
        sample.unnamed = None if is_named else tensor
        self._due[id(tensor)] = tensor, sample

    def _settle(self) -> None:
        due, self._due = self._due, {}
        for tensor, sample in due.values():
            self._take(tensor, sample)
        if update := self._update:
            self._update = None
            self._take_state(*update, f" after update {self.steps}")

    def _take_state(self, order: int, location: Location | None, moment: str) -> None:
        state: dict[int, tuple[str, torch.Tensor, bool]] = {}
        for root in self._modules.roots:
            for name, tensor in _state_of(root):
                if self.takes_buffers or is_parameter(tensor):
                    state.setdefault(id(tensor), (name, tensor, True))
        others = (_parameters_of(optimizer) for optimizer in list(self._optimizers.values()))
        for name, tensor in itertools.chain(*others, self._updated):
            state.setdefault(id(tensor), (name, tensor, False))
        for name, tensor, is_named in state.values():
            origin = origin_of(tensor)
            where = location or (origin.site.location() if origin and origin.site else None)
            notes = (f"it was {origin}",) if origin and location else ()
            sample = TensorSample(
                order, f"{name}{moment}", name, moment, where, self._advice, notes
            )
            sample.unnamed = None if is_named else tensor
            self._take(tensor, sample)

    def _sample_here(self, tensor: Any, subject: str, role: str, advice: str) -> TensorSample:
        frames = user_frames(self._thread)
        location, notes = locate(frames[0]) if frames else None, []
        if tensor is not None and location is not None:
            if (location, subject) not in self._variables:
                self._variables[location, subject] = _variable_holding(tensor, frames[0])
            if variable := self._variables[location, subject]:
                subject = f"`{variable}`, {role}," if role else f"`{variable}`"
        if module := self._running_module():
            notes.append(f"in the module `{module}`")
        key = f"{line_of(location)} {subject} {module}"
        return TensorSample(next(self._clock), key, subject, "", location, advice, tuple(notes))

    def _running_module(self) -> str:
        module = running_module()
        if module is None or module not in self._modules:
            return ""
        return self._modules.name_of(module)

    def _take(self, tensor: Any, sample: TensorSample, excluding: MeshAxis | None = None) -> None:
        claims = [
            (comparison, typ)
            for comparison, typ in self._claims(tensor, excluding)
            if comparison is not None and not comparison.is_closed
        ]
        tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
        if not claims or not isinstance(tensor, torch.Tensor):
            return
        if any(len(comparison.batch) >= MOST_IN_A_BATCH for comparison, _ in claims):
            self._unverified(f"the audit compares only {MOST_IN_A_BATCH} values in one step")
            return
        # A sample with no fingerprint keeps this rank's count equal to the others'.
        if can_fingerprint(tensor) and not self._is_in_flight(tensor):
            sample.fingerprint = fingerprint(tensor, exact=not self._settings.tolerance)
            kept = _samples_of(tensor)
            kept[:] = [*(each for each in kept[-_MOST_REMEMBERED:] if each()), weakref.ref(sample)]
        for comparison, typ in claims:
            comparison.batch.append((sample, typ))

    def _claims(
        self, tensor: Any, excluding: MeshAxis | None
    ) -> Iterator[tuple[AxisComparison | None, str]]:
        rank, world_size = self._audit_store.rank, self._audit_store.world_size
        if not is_dtensor(tensor):
            for axis, typ in _claimed_equal(tensor, excluding).items():
                if axis not in self._comparison_of:
                    ranks = ranks_along(axis, rank, world_size, self.destroyed_groups)
                    names = axis_label(axis), axis_key(axis)
                    self._comparison_of[axis] = self._comparison(ranks, *names)
                yield self._comparison_of[axis], typ
            return
        mesh = tensor.device_mesh
        for dim, placement in enumerate(tensor.placements):
            if placement.is_replicate() and mesh.size(dim) > 1 and mesh.get_coordinate():
                if (mesh, dim) not in self._comparison_on:
                    name = mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else f"mesh dim {dim}"
                    ranks = ranks_on_dim(mesh, dim, rank)
                    self._comparison_on[mesh, dim] = self._comparison(ranks, name, name)
                yield self._comparison_on[mesh, dim], "replicated"

    def _comparison(self, ranks: Collection[int], axis: str, key: str) -> AxisComparison | None:
        if not ranks:
            self._unverified(f"the audit cannot tell which ranks lie along `{axis}`")
            return None
        ordered = tuple(sorted(ranks))
        if ordered not in self.comparisons:
            self.comparisons[ordered] = AxisComparison(
                self._audit_store, ordered, axis, key, self._settings
            )
        return self.comparisons[ordered]


def _samples_of(value: Any) -> list[weakref.ref[TensorSample]]:
    """The last few that were taken of its memory. The list lives on the storage."""
    if not isinstance(value, torch.Tensor) or not can_fingerprint(value):
        return []
    with DisableTorchFunction():
        kept: list[weakref.ref[TensorSample]] = vars(value.untyped_storage()).setdefault(
            _SAMPLES, []
        )
    return kept


def _holds_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _is_data(value: Any) -> bool:
    """Whether it is neither a mask or an index, nor made from those alone."""
    last = next((reference() for reference in _samples_of(value)[-1:]), None)
    return _holds_data(value) and not (last and last.is_evidence)


def _claimed_equal(tensor: Any, excluding: MeshAxis | None = None) -> dict[MeshAxis, str]:
    """A buffer that is only partly filled reads as its filled parts, but holds anything."""
    equal = _equal_axes(type_of(tensor), excluding)
    for part in (parts_of(tensor) or ()) if equal else ():
        if not (part.type and part.type.is_zero):
            equal = {axis: typ for axis, typ in equal.items() if axis in _equal_axes(part.type)}
    return equal


def _equal_axes(typ: TensorType | None, excluding: MeshAxis | None = None) -> dict[MeshAxis, str]:
    """A literal, such as `torch.tensor(rank)`, only reads as R, and a loose type is a guess."""
    if typ is None:
        return {}
    return {
        axis: repr(kind)
        for axis, kind in typ.axes.items()
        if typ.known(axis) in (R, I)
        and axis not in typ.literal | typ.loose
        and (excluding is None or axis.isorthogonal(excluding))
    }


def _state_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not nn.parameter.is_lazy(tensor):
            yield f"`{name}`", tensor


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    for index, parameter in enumerate(parameters):
        yield f"parameter {index} of {type(optimizer).__name__}", parameter


def _variable_holding(tensor: torch.Tensor, frame: FrameType) -> str | None:
    return next((name for name, value in frame.f_locals.items() if value is tensor), None)
