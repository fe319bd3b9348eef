"""A program is Python text, one statement to a line, that the checker and the oracle both run."""

import functools
import itertools
import re
from typing import NamedTuple

AXES = "XYZ"
_TENSOR = re.compile(r"\b[twgb]\d+\b")


class Program(NamedTuple):
    mesh: tuple[int, ...]
    """The sizes of the axes X, Y and Z."""
    lines: tuple[str, ...] = ()
    local: bool = True
    strict: bool = True

    def __str__(self):
        head = f"# mesh={self.mesh}, local={self.local}, strict={self.strict}"
        return "\n".join([head, *self.lines])


class Claim(NamedTuple):
    """What the checker says of a tensor."""

    kinds: str
    """For each axis R, I, V or P; `?` if it has no type there, or only a part of it is P."""
    spec: tuple[tuple[int, ...], ...] = ()
    """For each dim, the axes that shard it. Empty if none does."""
    is_uniform: bool = True
    """False if its parts were written separately, with different types."""

    def dim_of(self, axis):
        return next((dim for dim, entry in enumerate(self.spec) if axis in entry), None)


class Statement(NamedTuple):
    code: object
    target: str | None
    """The tensor that it makes or writes."""
    operands: tuple[str, ...]
    is_assignment: bool
    calls: frozenset[str]
    """The plain functions that it calls."""


@functools.lru_cache(maxsize=1 << 14)
def parse(line):
    names = _TENSOR.findall(line)
    is_assignment = bool(re.match(r"\w+ = ", line))
    out = re.search(r"out=(\w+)", line)
    target = out[1] if out else next(iter(names), None)
    operands = tuple(dict.fromkeys(names[is_assignment:]))
    calls = frozenset(re.findall(r"(?<![.\w])(\w+)\(", line))
    return Statement(compile(line, "<program>", "exec"), target, operands, is_assignment, calls)


@functools.cache
def groups_of(mesh):
    """The name and axes of each group: X, Y, XY and so on."""
    axes = range(len(mesh))
    subsets = (subset for n in axes for subset in itertools.combinations(axes, n + 1))
    return {"".join(AXES[axis] for axis in subset): subset for subset in subsets}


@functools.cache
def ranks_along(mesh, axes):
    """The ranks of every group that spans `axes`."""
    groups = {}
    for rank, place in enumerate(itertools.product(*map(range, mesh))):
        elsewhere = tuple(at for axis, at in enumerate(place) if axis not in axes)
        groups.setdefault(elsewhere, []).append(rank)
    return tuple(map(tuple, groups.values()))
