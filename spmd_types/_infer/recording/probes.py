"""The recorder of profiles, for a rank that has no values."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._compare.fingerprints import Reading
from ..._profiles.observer import observer_in
from ..._profiles.record.recorder import ProfileRecorder
from ..._profiles.record.traces import Sample
from ..._runtime.scope import current_scope
from .observer import Tracer


class ProbingRecorder(ProfileRecorder):
    """Each sample holds only the number of a probe in the trace, until that has been solved."""

    def __init__(self) -> None:
        super().__init__(exact=True)
        self._tracer: Tracer | None = None

    def on_enter(self) -> None:
        self._tracer = observer_in(current_scope(), Tracer)

    def _sample(self, tensors: Sequence[Tensor]) -> Sample | None:
        probe = self._tracer.probe(tensors) if self._tracer else None
        return None if probe is None else Sample(Reading("", [probe]), False, False)
