"""Runs a program on all ranks in step, and holds the checker's claims to the numbers.

Neither this module nor those that it imports use `spmd_types`.
"""

import math
import re

import torch

from tests.fuzz.program import parse, ranks_along
from tests.fuzz.simulation import FUNCTIONS, Counterexample, World, close

_KEEP_MEANING = re.compile(r"= (all_gather|all_to_all|convert|redistribute|custom|hooked)\(")
_SUMS = re.compile(r"= (all_reduce|reduce_scatter)\((?!.*(avg|src=V))")
_OVERWRITES = re.compile(r"copy_|out=|(?<!\])\] = ")
_JOINS = re.compile(r"torch\.(cat|stack)\(")
_GLOBALS = {"torch": torch, "F": torch.nn.functional, "f64": torch.float64}


def _with_detach(line):
    """In place of `.data`, so that autograd notices if a value that it saved is overwritten."""
    return parse(re.sub(r"\.data\b(?! =)", ".detach()", line))


class Oracle:
    def __init__(self, program):
        self.mesh, self.local = program.mesh, program.local
        self.world = World(program.mesh)
        self.together = self.world.names()
        self.ranks = [dict(_GLOBALS) for _ in range(math.prod(program.mesh))]
        self.claims, self.first_claims = {}, {}

    def values(self, name):
        return [names[name] for names in self.ranks]

    def run(self, line, claims):
        """Run one statement. `claims` are those that it made or may have changed."""
        statement = parse(line)
        is_joint = not FUNCTIONS.isdisjoint(statement.calls)
        expected = self._meant(line, _with_detach(line), is_joint, claims)
        self.execute(line)
        self.note(claims)
        for name, claim in claims.items():
            self._require_equal(name, claim)
        if expected is not None and not close(self._whole(statement.target), expected):
            raise Counterexample(f"`{statement.target}` does not stand for the whole result")

    def execute(self, line):
        statement = _with_detach(line)
        if FUNCTIONS.isdisjoint(statement.calls):
            for names in self.ranks:
                exec(statement.code, names)
        else:
            self._run_together(statement)

    def note(self, claims):
        self.claims.update(claims)
        for name, claim in claims.items():
            self.first_claims.setdefault(name, claim)

    def _run_together(self, statement):
        names = self.together
        names.update({name: self.values(name) for name in statement.operands})
        if "backward" in statement.calls:
            copies = self._copies(*statement.operands)
            names["backward"] = lambda *args: self.world.backward(*args, copies=copies)
        exec(statement.code, names)
        if statement.is_assignment:
            for rank, value in zip(self.ranks, names[statement.target], strict=True):
                rank[statement.target] = value

    def _copies(self, root, seed=None):
        """A loss that is equal on the ranks of an axis counts once, and any other is summed."""
        kinds = zip(self.first_claims[root].kinds, self.claims[seed or root].kinds, strict=True)
        if seed is None:
            kinds = ((kind, "I") for kind in self.first_claims[root].kinds)
        return math.prod(n for n, k in zip(self.mesh, kinds, strict=True) if set(k) <= set("RI"))

    def _require_equal(self, name, claim):
        axes = tuple(axis for axis, kind in enumerate(claim.kinds) if kind in "RI")
        for first, *others in ranks_along(self.mesh, axes):
            for other in others:
                if not close(self.ranks[other][name], self.ranks[first][name]):
                    raise Counterexample(f"`{name}` is {claim.kinds}, but differs between ranks")

    def _meant(self, line, statement, is_joint, claims):
        """What the statement gives for its operands' whole values, if that is its meaning."""
        before = [self.claims[name] for name in statement.operands]
        after = claims.get(statement.target) or self.claims.get(statement.target)
        if not before or ".grad" in line or not all(map(self._has_whole, (*before, after))):
            return None
        if is_joint and self.local:
            return None
        if not any("P" in claim.kinds or claim.spec for claim in (*before, after)):
            return None
        wholes = {name: self._whole(name) for name in statement.operands}
        # Zeros fit any sharding, and parts that were written separately may each have their own.
        if not self.local and not all(
            whole.any() and self.claims[name].is_uniform for name, whole in wholes.items()
        ):
            return None
        if is_joint:
            is_comparable = _KEEP_MEANING.search(line) or _SUMS.search(line)
            # Literals may be summed, to count the ranks.
            is_count = _SUMS.search(line) and before[0].kinds.count("P") <= after.kinds.count("P")
            return wholes[statement.operands[0]] if is_comparable and not is_count else None
        if not self.local:  # A write may give its target another sharding.
            if not statement.is_assignment and self.claims[statement.target][:2] != after[:2]:
                return None
            if _OVERWRITES.search(line) and len({claim.kinds for claim in before}) > 1:
                return None
        if not self.local and _JOINS.search(line):
            wholes = {name: self._repeated(whole, before) for name, whole in wholes.items()}
        names = {**_GLOBALS, **wholes}
        try:
            exec(statement.code, names)
        except (RuntimeError, IndexError) as error:
            raise Counterexample(f"it makes no sense for the whole tensors: {error}") from None
        return names[statement.target]

    def _repeated(self, whole, claims):
        """What is joined to each piece of length 1 stands for one copy of itself for each piece."""
        shape = list(whole.shape)
        for claim in claims:
            for dim, entry in enumerate(claim.spec):
                if entry and shape[dim : dim + 1] == [1] and len(claim.spec) == len(shape):
                    shape[dim] = math.prod(self.mesh[axis] for axis in entry)
        return whole.expand(shape)

    def _has_whole(self, claim):
        return "?" not in claim.kinds and (
            self.local
            or all(claim.dim_of(a) is not None for a, k in enumerate(claim.kinds) if k == "V")
        )

    def _whole(self, name):
        """The value that the last rank's tensor stands for: shares summed, and pieces joined."""
        claim, count = self.claims[name], len(self.mesh)
        with torch.no_grad():
            x = torch.stack(self.values(name))
        x = x.unflatten(0, self.mesh)
        for axis, kind in enumerate(claim.kinds):
            if kind == "P":
                x = x.sum(axis, keepdim=True)
        for dim, entry in enumerate(claim.spec):
            for axis in reversed(entry):
                x = torch.cat(x.split(1, axis), count + dim)
        return x[(-1,) * count].clone()
