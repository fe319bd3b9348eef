"""What one run knows for its verdict, apart from the trails: its errors, stages and passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Final

from torch import Tensor

from ..._core.diagnostics.codes import CODES, Layer
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.locations import Location
from ..._core.diagnostics.verdict import Doubt
from ..._core.mesh_axis import MeshAxis
from ..._runtime.memory import holds_gradient
from ..._runtime.tags import Transient
from ..._torch.private import AccumulateGrad, running_node
from .gaps import Gap, Gaps, add, sighted
from .trails import Edges, Spread, known_trail, trail_of

_REFUSED: Final = "_spmd_refused"


class _Refusal(Transient):
    __slots__ = ("code",)

    def __init__(self, code: str) -> None:
        self.code = code


class Ledger:
    """The nested blocks of a run share it."""

    def __init__(self) -> None:
        self.token = object()
        """Stands for this run where it must not be kept alive."""
        self.stage_axes: set[MeshAxis] = set()
        """Those along which ranks are pipeline stages, each with parameters of its own."""
        self.unstepped: dict[int, tuple[Any, Location | None]] = {}
        """The optimizers that have yet to make a step, and where each was made."""
        self.error: str | None = None
        """The code of the last error, which explains the types that were lost after it."""
        self.stray_error: str | None = None
        """That of one which cannot be pinned on some parameters, and so casts doubt on all."""
        self.blind_spot: Doubt | None = None
        """Why no parameter of this run can be verified."""
        self.in_step: Gaps = {}
        """Every gap of this step, for a tensor whose gradient is copied from other leaves."""
        self.has_updated = False
        self.is_delegated = False
        """Whether an integration is accounting for the optimizers that step now."""
        self.passes = 0
        self.passes_since_return = 0
        self.searched_in: int | None = None
        """The pass after which the heap was last searched for names."""
        self.handed_on: Gaps = {}
        """The gaps above leaves that are activations, from which another pass may go on."""
        self._running: list[Spread] = []

    def start_afresh(self) -> None:
        self.token, self.in_step, self.handed_on = object(), {}, {}
        self.passes_since_return = 0

    @contextlib.contextmanager
    def following(self, edges: Edges, at_start: Gaps) -> Iterator[Spread]:
        outer, caller = self._running[-1] if self._running else None, running_node()
        if outer is None and self.has_updated:
            self.in_step, self.handed_on, self.has_updated = {}, {}, False
        self.passes += 1
        self.passes_since_return += 1
        add(at_start, self.handed_on if outer is None else outer.above(caller))
        spread = Spread(edges, at_start)
        spread.from_marks()
        self._running.append(spread)
        try:
            yield spread
        finally:
            self._running.remove(spread)
            add(self.in_step, spread.found)
            for trail in map(trail_of, spread.leaves.values()):
                if trail.is_parameter or trail.is_held:
                    continue
                if outer is None:
                    add(self.handed_on, trail.gaps)
                elif caller is not None:
                    outer.down_from([caller], trail.gaps)

    def doubt_in_backward(self, doubt: Doubt, receiver: Any = None) -> None:
        """The node that is running passes on a gradient that was not followed, to one or to all."""
        if (node := self._running_node()) is not None:
            self._running[-1].doubt(node if receiver is None else receiver, doubt)

    def _running_node(self) -> Any:
        # What a leaf's own hooks do shows in the type of its gradient.
        node = running_node() if self._running else None
        return None if type(node) is AccumulateGrad else node

    def found(self, diagnostic: Diagnostic) -> None:
        if diagnostic.severity != "error" or CODES[diagnostic.code].layer is Layer.RANKS:
            return
        self.error = diagnostic.code
        if (node := self._running_node()) is None:
            self.stray_error = diagnostic.code
        else:
            self._running[-1].down_from([node], sighted(Gap(code=diagnostic.code)))

    @contextlib.contextmanager
    def pinning(self, code: str, culprits: Iterable[Any]) -> Iterator[None]:
        """Around the report of an error whose consequences the types will show."""
        for culprit in culprits:
            if isinstance(culprit, Tensor) and holds_gradient(culprit) and not known_trail(culprit):
                culprit.__dict__[_REFUSED] = _Refusal(code)
        stray = self.stray_error
        yield
        self.stray_error = stray


def refusal_of(gradient: Tensor | None) -> str | None:
    """The code with which a use of this gradient was refused, since it was last asked."""
    refusal = None if gradient is None else gradient.__dict__.pop(_REFUSED, None)
    return refusal.code if isinstance(refusal, _Refusal) else None
