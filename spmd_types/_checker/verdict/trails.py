"""What lay on the way from the loss to each leaf, in the passes since it was last updated."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor

from ..._core.diagnostics.verdict import Doubt
from ..._core.mesh_axis import MeshAxis
from ..._core.regions import Region
from ..._runtime.memory import region_of
from ..._runtime.tags import Transient, hide_tags, is_dtensor
from ..._torch.functorch import is_wrapper
from ..._torch.private import AccumulateGrad, DisableTorchFunction, node_number
from . import doubts
from .gaps import Gap, Gaps, add, marks_on, sighted, unseen

_TRAIL: Final = "_spmd_trail"
_serials: Final = itertools.count()

Edges: TypeAlias = Mapping[Any, Sequence[Any]]
"""Each node of a pass, with those to which it sends gradients."""


class Trail(Transient):
    """It lives on its parameter, and so outlasts a block. It holds no tensor."""

    def __init__(self, is_parameter: bool) -> None:
        self.serial, self.is_parameter = next(_serials), is_parameter
        self.name: str | None = None
        self.gaps: Gaps = {}
        self.is_reached = False
        """Whether a backward pass has ever given it a gradient."""
        self.is_spent = False
        """Whether it has been updated since the last such pass."""
        self.is_held = False
        """Whether an optimizer holds it, whose step is then its update."""
        self.reduced_over: MeshAxis | None = None
        """By DDP or FSDP."""
        self.written_on: frozenset[MeshAxis] | None = None
        """The axes on which all that the running step wrote to it was followed."""
        self.seen: tuple[object, int] | None = None
        """The run that last gave it a gradient, and its version then."""

    def receives(self, gaps: Gaps) -> None:
        if self.is_spent:
            self.gaps, self.is_spent = {}, False
        self.is_reached = True
        add(self.gaps, gaps)

    def __deepcopy__(self, memo: object) -> Any:
        return None


def known_trail(tensor: Any) -> Trail | None:
    trail = tensor.__dict__.get(_TRAIL)
    return trail if type(trail) is Trail else None


def trail_of(tensor: Tensor) -> Trail:
    trail = known_trail(tensor)
    if trail is None:
        hide_tags(tensor)
        trail = tensor.__dict__[_TRAIL] = Trail(isinstance(tensor, torch.nn.Parameter))
    return trail


def stands_for(gathered: Tensor, sharded: Tensor) -> None:
    """Backward reaches one tensor, and the optimizer updates the other."""
    hide_tags(gathered)
    gathered.__dict__[_TRAIL] = trail = trail_of(sharded)
    _place(sharded, trail)


def _residents(tensor: Any) -> weakref.WeakKeyDictionary[Trail, Region] | None:
    """The leaves in the memory of `tensor`, which a write through any alias updates."""
    if tensor.layout is not torch.strided or tensor.is_nested or is_wrapper(tensor):
        return None
    try:
        attributes = vars(tensor.untyped_storage())
    except RuntimeError:  # A subclass with no memory of its own.
        return None
    if _TRAIL not in attributes:
        attributes[_TRAIL] = weakref.WeakKeyDictionary()
    residents: weakref.WeakKeyDictionary[Trail, Region] = attributes[_TRAIL]
    return residents


def local_part(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _place(leaf: Tensor, trail: Trail) -> None:
    with DisableTorchFunction():
        local = local_part(leaf)
        if (residents := _residents(local)) is not None and trail not in residents:
            residents[trail] = region_of(local)


def trails_under(target: Tensor) -> list[Trail]:
    """Those of the leaves that a write to `target` changes."""
    if trail := known_trail(target):
        return [trail]
    with DisableTorchFunction():
        local = local_part(target)
        if not (residents := _residents(local)):
            return []
    region = region_of(local)
    return [trail for trail, own in residents.items() if own.overlaps(region)]


def leaves_around(parameter: Tensor) -> list[Region]:
    """If backward never reaches `parameter`, the larger leaves of which it is a part."""
    if (trail := known_trail(parameter)) and trail.is_reached:
        return []
    with DisableTorchFunction():
        if is_dtensor(parameter) or not (residents := _residents(parameter)):
            return []
    own = region_of(parameter)
    return [each for each in residents.values() if each.contains(own) and each != own]


class Spread:
    """Carries the gaps of one pass down its graph, to the trails of its leaves."""

    def __init__(self, edges: Edges, everywhere: Gaps) -> None:
        self._edges, self._everywhere = edges, everywhere
        self._at: dict[Any, Gaps] = {}
        self.leaves = {node: node.variable for node in edges if type(node) is AccumulateGrad}
        self.found: Gaps = dict(everywhere)
        """Every gap of the pass."""
        for leaf in self.leaves.values():
            trail = trail_of(leaf)
            if trail.reduced_over is None and leaf.grad is None:  # That gradient was thrown away.
                trail.gaps.pop(Gap(doubts.UNSEEN_BACKWARD), None)
            trail.receives(everywhere)
            _place(leaf, trail)

    def from_marks(self) -> None:
        starts: dict[Gap, list[Any]] = {}
        for node in self._edges:
            if marks := marks_on(node):
                add(self.found, marks)
                for gap in marks:
                    starts.setdefault(gap, []).append(node)
        for gap, nodes in starts.items():
            self.down_from(nodes, {gap: self.found[gap]})
        self._from_unseen_stretches()

    def _from_unseen_stretches(self) -> None:
        """The program may vouch for a kernel by declaring its result, but not for more."""
        if not unseen.stretches:
            return
        oldest = min(map(node_number, self._edges), default=0)
        recent = itertools.takewhile(lambda x: x.numbers.stop > oldest, reversed(unseen.stretches))
        stretches = list(recent)[::-1]
        stops = [each.numbers.stop for each in stretches]
        for node in self._edges if stretches else ():
            at = bisect.bisect_right(stops, number := node_number(node))
            if at < len(stops) and number in (stretch := stretches[at]).numbers:
                read = [each for each in self._edges[node] if each in self.leaves]
                if starts := [node] if stretch.communicates else read:
                    gap = Gap(doubts.UNSEEN_FORWARD)
                    self.down_from(starts, sighted(gap, location=stretch.location))

    def above(self, node: Any) -> Gaps:
        """The gaps between the loss and `node`."""
        return self._everywhere | self._at.get(node, {})

    def down_from(self, nodes: Iterable[Any], gaps: Gaps) -> None:
        add(self.found, gaps)
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node is not None and not gaps.keys() <= self._at.setdefault(node, {}).keys():
                add(self._at[node], gaps)
                waiting += self._edges.get(node) or [each for each, _ in node.next_functions]
                if node in self.leaves:
                    add(trail_of(self.leaves[node]).gaps, gaps)

    def doubt(self, node: Any, doubt: Doubt) -> None:
        self.down_from([node], sighted(Gap(doubt), location=doubt.location))
