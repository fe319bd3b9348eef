"""Whether a whole program's updates are right, by arithmetic on all ranks in step.

Right means that at each update every gradient is one multiple of the true one. This module does
not use `spmd_types`.
"""

import math

import torch

from tests.fuzz.oracle import Oracle
from tests.fuzz.program import parse
from tests.fuzz.simulation import World, close

_CLEARLY_WRONG = 1e-2


class _Tally(World):
    """It notes how each update fares, where `World` would stop at the first mistake."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.distances, self.is_informative = [], False
        self.is_moot = False

    def _require_right_backward(self, written, true):
        """A later step may make up for it."""

    def backward(self, root, seed=None, *, copies):
        # A write may have made unequal what was declared equal.
        for each in self._parameters.values():
            for first, *others in self._along(each.kinds, ("R", "I")):
                self.is_moot |= any(not each.values[first].equal(each.values[x]) for x in others)
        super().backward(root, seed, copies=copies)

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


def _tally(program, claims, counts_copies_once):
    oracle = Oracle(program)
    oracle.world = _Tally(program.mesh)
    oracle.together = oracle.world.names()
    if not counts_copies_once:
        oracle._copies = lambda *tensors: 1
    for line, claimed in zip(program.lines, claims, strict=True):
        oracle.execute(line)
        oracle.note(claimed)
    # After a write to a detached alias, autograd's own answer is no derivative.
    aliases = (
        parse(line).target for line in program.lines if line.endswith((".data", ".detach()"))
    )
    oracle.world.is_moot |= any(oracle.ranks[0][name].requires_grad for name in aliases)
    return oracle.world


def truth_of(program, claims):
    """True, False, or None if the program proves nothing: no gradient, or an error near rounding.

    A loss that several ranks hold may count once, or once for each.
    """
    tallies = [_tally(program, claims, once) for once in (True, False)]
    worst = min(max(each.distances, default=0.0) for each in tallies)
    is_moot = tallies[0].is_moot or not tallies[0].is_informative
    if is_moot or math.isnan(worst) or 0 < worst < _CLEARLY_WRONG:
        return None
    return not worst
