"""Taking one rank's fingerprints of tensors, and following their dims."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from ..._checker.events import Collective
from ..._checker.operands import undispatched
from ..._compare.fingerprints import can_fingerprint, fingerprint, read
from ..._core.rules.moves import Move
from ..._ops import BoundCall
from ..._runtime.tags import is_dtensor
from ..._torch.private import DisableTorchFunction, in_backward
from ..observer import ProfileObserver
from .dims import DimTracker, sharded_by_type
from .traces import Moment, Sample, SampleKey, Trace

MOST_PASSES: Final = 16
MOST_CALLS_IN_A_PASS: Final = 256
PASSES_WITH_DIMS: Final = 2
"""Ops are followed for one more, since evidence may come after the tensor that it is about."""


class Sampler(ProfileObserver):
    def __init__(self, exact: bool) -> None:
        super().__init__()
        self._exact, self._trace = exact, Trace()
        self._passes = 0
        self._counts: collections.Counter[object] = collections.Counter()
        self._dims = DimTracker()

    def _moment(self, of: object) -> Moment | None:
        """Evaluation is counted apart, since it may be the work of one rank."""
        moment = (self._passes, torch.is_grad_enabled())
        self._counts[of, moment] += 1
        count = self._counts[of, moment]
        is_early = self._passes < MOST_PASSES and count <= MOST_CALLS_IN_A_PASS
        return (*moment, count) if is_early else None

    def _take(self, key: SampleKey | None, moment: Moment | None, *tensors: Any) -> None:
        if key is None or moment is None:
            return
        series = self._trace.samples.setdefault(key, {})
        if not key.is_gradient and key.section != "sums" and isinstance(tensors[0], Tensor):
            self._note_dims(key, moment, tensors[0])
        tensors = tuple(x._local_tensor if is_dtensor(x) else x for x in tensors)
        is_readable = all(isinstance(x, Tensor) and can_fingerprint(x) for x in tensors)
        if is_readable and (sample := self._sample(tensors)):
            series[moment] = sample

    def _sample(self, tensors: Sequence[Tensor]) -> Sample | None:
        with DisableTorchFunction(), undispatched(), torch.no_grad():
            x = tensors[0] if len(tensors) == 1 else torch.cat([t.flatten() for t in tensors])
            if x.element_size() == 1 and x.is_floating_point():
                x = x.float()  # Few ops take 8-bit floats.
            is_constant = bool((x == x.flatten()[:1]).all()) if x.numel() else True
            is_zero = not bool((x.isfinite() & (x != 0)).any())
            return Sample(read([fingerprint(x, self._exact)])[0], is_constant, is_zero)

    def _note_dims(self, key: SampleKey, moment: Moment, tensor: Tensor) -> None:
        if self._passes < PASSES_WITH_DIMS and not in_backward():
            with DisableTorchFunction(), undispatched():
                self._trace.dims.setdefault(key, {})[moment] = self._dims.observe(tensor)
                self._trace.placed.update((key, axis) for axis in sharded_by_type(tensor))

    @property
    def _follows_dims(self) -> bool:
        return self._passes <= PASSES_WITH_DIMS and not in_backward()

    def on_op_call(self, call: BoundCall) -> None:
        if self._follows_dims:
            self._dims.follow_op(call, in_model=bool(self._running.calls))

    def after_move(self, move: Move, x: Tensor, result: Tensor) -> None:
        if self._follows_dims:
            self._dims.follow_move(move, x, result)

    def after_collective(self, collective: Collective, result: Any) -> None:
        if self._follows_dims and collective.checked:
            self._dims.follow_collective(collective)
