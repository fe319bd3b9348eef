"""Whether a whole program's updates are right, by arithmetic on all ranks in step.

Right means that at each update every gradient is one multiple of the true one. This module does
not use `spmd_types`.
"""

import math

import torch

from tests.fuzz.oracle import Oracle
from tests.fuzz.program import parse
from tests.fuzz.simulation import FUNCTIONS, World, close

_CLEARLY_WRONG = 1e-2


class _Tally(World):
    """It notes how each update fares, where `World` would stop at the first mistake."""

    def __init__(self, mesh, counts):
        super().__init__(mesh)
        self._counts, self.first_values = counts, {}
        self.distances, self.is_informative = [], False
        self.is_moot = False

    def _require_right_backward(self, written, true):
        """A later step may make up for it."""

    def backward(self, root, seed=None, *, copies):
        # A write may have made unequal what was declared equal.
        for each in self._parameters.values():
            for first, *others in self._along(each.kinds, ("R", "I")):
                self.is_moot |= any(not each.values[first].equal(each.values[x]) for x in others)
        self._losses = self.first_values[id(root[0])]
        super().backward(root, seed, copies=copies)

    def _shares_of(self, seed, copies):
        """A loss that several ranks hold may count once, or once for each."""
        if self._counts != "equal once":
            return super()._shares_of(seed, copies if self._counts == "by type" else 1)
        pairs = list(zip(self._losses, seed, strict=True))
        return [b / sum(a.equal(x) and b.equal(y) for x, y in pairs) for a, b in pairs]

    def update(self, *weights, how, averaged):
        weights = [w for w in weights if w[0].grad is not None]
        given = [torch.stack([leaf.grad for leaf in w]) for w in weights]
        truths = (self._parameters[id(w[0])].truth for w in weights)
        true = [g * 0 if t is None else t for g, t in zip(given, truths, strict=True)]
        self.distances.append(_distance(given, true))
        self.is_informative |= any(t.abs().max() > 1e-9 for t in true)
        for w in weights:
            self._parameters[id(w[0])].truth = None
            with torch.no_grad():
                for leaf in w:
                    leaf -= 0.01 * leaf.grad


def _distance(given, true):
    """Of the worst weight on the worst rank, from the multiple that fits them all best."""
    square = sum((t * t).sum() for t in true)
    multiple = (
        sum((g * t).sum() for g, t in zip(given, true, strict=True)) / square if square else 1
    )
    if abs(multiple) < 1e-9:
        return math.inf
    pairs = [pair for g, t in zip(given, true, strict=True) for pair in zip(g, t, strict=True)]
    gaps = ((g - multiple * t).norm() / g.norm() for g, t in pairs if not close(g, multiple * t))
    return float(max(gaps, default=0.0))


def _tally(program, claims, counts):
    oracle = Oracle(program)
    world = oracle.world = _Tally(program.mesh, counts)
    oracle.together = world.names()
    for line, claimed in zip(program.lines, claims, strict=True):
        oracle.execute(line)
        oracle.note(claimed)
        statement = parse(line)
        if statement.is_assignment:
            made = oracle.values(statement.target)
            world.first_values[id(made[0])] = [each.detach().clone() for each in made]
        if line.startswith(("raw_all_gather", "raw_reduce_scatter", "raw_all_to_all")):
            # The simulation does not differentiate these.
            world.is_moot |= oracle.ranks[0][statement.operands[-1]].requires_grad
        is_write = not statement.is_assignment and FUNCTIONS.isdisjoint(statement.calls)
        if is_write or "inplace" in line:
            world.is_moot |= _has_two_histories(oracle.ranks[0], statement.target)
    return world


def _has_two_histories(names, written):
    """After a write through an alias that autograd does not know, its answer is no derivative."""

    def base(x):
        return x if x._base is None else x._base

    target = names[written]
    tensors = (x for x in names.values() if isinstance(x, torch.Tensor) and x.requires_grad)
    address = target.untyped_storage().data_ptr()
    aliases = (x for x in tensors if x.untyped_storage().data_ptr() == address)
    return target.requires_grad and any(base(x) is not base(target) for x in aliases)


def truth_of(program, claims):
    """True, False, or None if the program proves nothing.

    It proves nothing if it has no gradient, if its error is near rounding, or if only its types
    can say how much each of its losses counts.
    """
    tallies = [_tally(program, claims, counts) for counts in ("each", "equal once", "by type")]
    each, once, by_type = (max(tally.distances, default=0.0) for tally in tallies)
    worst = min(each, once)
    is_moot = tallies[0].is_moot or not tallies[0].is_informative or (worst and not by_type)
    if is_moot or math.isnan(worst) or 0 < worst < _CLEARLY_WRONG:
        return None
    return not worst
