"""What is known of a program: a tree of names, whose leaves are sets of observations.

Joining is the union of those sets, so no order of ranks, steps or runs matters. A set is read as a
type only when it is used: an empty one is not yet known, and one with rival words is a conflict.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

Words: TypeAlias = frozenset[str]
Tree: TypeAlias = Mapping[str, Any]
Path: TypeAlias = tuple[str, ...]
_Axis = TypeVar("_Axis")

EQUAL: Final = "equal"
"""The same on all ranks, with no gradient to tell R from I."""
TYPES: Final = ("R", "I", "V", "P", EQUAL)
"""And `S(d)`, which says more than V."""
NO_COLLECTIVE: Final = "none"
RESULT: Final = "return"
EACH_RESULT: Final = "return.*"
"""For a tuple whose tensors are alike. Otherwise they are `return.0` and so on."""
IN_FORWARD: Final = "in forward"
IN_BACKWARD: Final = "in backward"
WORLD: Final = "world"
"""The only axis of a program that makes no groups."""

LEVELS: Final = {
    "parameters": ("class", "pattern", "axis"),
    "buffers": ("class", "pattern", "axis"),
    "variables": ("function", "pattern", "axis"),
    "inputs": ("class", "argument", "axis"),
    "losses": ("function", "axis"),
    "functions": ("class", "hash", "call", "axis", "argument"),
}
"""For each section, what the names at each depth stand for."""

OF_STAGES: Final = ("parameters", "buffers", "variables", "inputs")
"""The sections that each stage of a pipeline has for itself."""

_SHARD: Final = re.compile(r"S\((0|[1-9][0-9]?)\)")
_MAIN: Final = "__main__."
_POSITION: Final = re.compile(r"(?<![^.])\d+(?=:)|(?<=\[)\d+(?=\])")


class Stage(NamedTuple):
    """One stage of a pipeline along `axis`."""

    axis: str
    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number} of {self.total}"

    @property
    def role(self) -> str:
        return "first" if not self.number else "last" if self.number == self.total - 1 else "middle"


Entry: TypeAlias = tuple[Path, Iterable[str] | None]
"""With None for its words, it only says that its path exists."""


@dataclass(frozen=True)
class Profile:
    axes: frozenset[str] = frozenset()
    """The axes on which something is known."""
    tree: Tree = field(default_factory=dict)
    """What holds on every rank."""
    stages: Mapping[Stage, Tree] = field(default_factory=dict)
    """What holds in one stage. Another may use the same names for other things."""

    @staticmethod
    def of(
        axes: Iterable[str],
        entries: Iterable[Entry],
        stages: Mapping[Stage, Iterable[Entry]] | None = None,
    ) -> Profile:
        trees = {stage: _tree_of(each) for stage, each in (stages or {}).items()}
        return Profile(frozenset(axes), _tree_of(entries), {s: t for s, t in trees.items() if t})

    def section(self, name: str) -> Tree:
        found: Tree = self.tree.get(name, {})
        return found

    def trees(self) -> list[tuple[Stage | None, Tree]]:
        return [(None, self.tree), *sorted(self.stages.items())]

    def conflicts(self) -> list[tuple[Stage | None, Path, Words]]:
        """A module may be called with different types, so inputs have no conflicts."""
        return [
            (stage, path, words)
            for stage, tree in self.trees()
            for path, words in entries(tree)
            if words and are_rivals(words)
            if path[0] != "inputs" and path[-1] not in (IN_FORWARD, IN_BACKWARD)
        ]

    def has_shards(self) -> bool:
        leaves = (words or () for _, tree in self.trees() for _, words in entries(tree))
        return any(is_shard(word) for words in leaves for word in words)


def _tree_of(entries: Iterable[Entry]) -> Tree:
    tree: dict[str, Any] = {}
    for path, words in entries:
        node = tree
        for name in path if words is None else path[:-1]:
            node = node.setdefault(name, {})
        if words is not None:
            node[path[-1]] = union([node.get(path[-1], ()), words])
    return tree


def union(sets: Iterable[Iterable[str]]) -> Words:
    """A word gives way to one that says the same and more."""
    words = frozenset[str]().union(*sets)
    words -= {"V"} if any(map(is_shard, words)) else set()
    return words - {EQUAL} if words & {"R", "I"} else words


def shard(dim: int) -> str:
    return f"S({dim})"


def is_shard(word: str) -> bool:
    return _SHARD.fullmatch(word) is not None


def local(words: Words) -> Words:
    """With V for each `S(d)`."""
    return frozenset("V" if is_shard(word) else word for word in words)


def are_rivals(words: Words) -> bool:
    """Shards along different dims are not: they are V."""
    return len(local(words)) > 1


def sharded_dims(types: Mapping[_Axis, Words]) -> dict[_Axis, int]:
    """The dim that each axis shards. A profile cannot say how two axes nest in one dim."""
    dims = {
        axis: int(found[1])
        for axis, words in types.items()
        if len(words) == 1 and (found := _SHARD.fullmatch(min(words)))
    }
    return {axis: dim for axis, dim in dims.items() if list(dims.values()).count(dim) == 1}


def entries(tree: Tree, above: Path = ()) -> Iterator[tuple[Path, Words | None]]:
    for name, node in sorted(tree.items()):
        if isinstance(node, frozenset):
            yield (*above, name), node
        elif node:
            yield from entries(node, (*above, name))
        else:
            yield (*above, name), None


def join(profiles: Sequence[Profile]) -> Profile:
    stages: dict[Stage, list[Entry]] = {}
    for each in profiles:
        for stage, tree in each.stages.items():
            stages.setdefault(stage, []).extend(entries(tree))
    return Profile.of(
        (axis for each in profiles for axis in each.axes),
        (entry for each in profiles for entry in entries(each.tree)),
        stages,
    )


def joined(trees: Iterable[Tree]) -> Tree:
    return _tree_of(entry for tree in trees for entry in entries(tree))


def only(words: Words | None) -> str | None:
    """The one local type in a set that is neither unknown nor a conflict."""
    return min(local(words)) if words and not are_rivals(words) else None


def of_code(section: Tree, name: str) -> Tree | None:
    """The entry for a qualified name. A script's own code is also found when it is imported."""
    found = [section[name]] if name in section else []
    for other in () if found else section:
        if _is_run_as(other, name) or _is_run_as(name, other):
            found.append(section[other])
    return found[0] if len(found) == 1 else None


def _is_run_as(script_name: str, name: str) -> bool:
    return script_name.startswith(_MAIN) and name.endswith(script_name[len(_MAIN) - 1 :])


def of_pattern(patterns: Tree, pattern: str) -> Tree | None:
    """A layer at a position that was not recorded is like all those of its class that were."""
    if pattern in patterns:
        found: Tree = patterns[pattern]
        return found
    alike = [node for name, node in patterns.items() if anywhere(name) == anywhere(pattern)]
    return joined(alike) if alike else None


def look_up(
    profile: Profile, stage: Stage | None, section: str, owner: str, pattern: str
) -> Tree | None:
    """The entry for a tensor of a stage, or of a program that has no stages."""
    for trees in (*_like(profile.stages, stage, section), [profile.tree]):
        owners = (of_code(tree.get(section, {}), owner) for tree in trees)
        found = [of_pattern(patterns, pattern) for patterns in owners if patterns is not None]
        if nodes := [node for node in found if node is not None]:
            return joined(nodes)
    return None


def _like(stages: Mapping[Stage, Tree], stage: Stage | None, section: str) -> list[list[Tree]]:
    """The recorded stages that may stand for `stage`, the most similar first."""
    if stage is not None and stage in stages:
        return [[stages[stage]]]
    role = "first" if stage is None else stage.role
    # The first stage is given the batch, and the others are given activations.
    others = [s for s in stages if section != "inputs" or role == "first" or s.number]
    return [[stages[s] for s in stages if s.role == role], [stages[s] for s in others]]


@functools.lru_cache(maxsize=4096)
def anywhere(pattern: str) -> str:
    """`mlp.*:Linear.weight` for `mlp.2:Linear.weight`, and `weights[*]` for `weights[2]`."""
    return _POSITION.sub("*", pattern)


def subject(path: Path) -> str:
    """What a message calls the entry at `path`."""
    section, owner, *names = path
    short = owner.rpartition(".")[2]
    if section == "losses":
        return f"the loss of `{short}`"
    if section == "functions":
        what = "the result" if names[-1].partition(".")[0] == RESULT else f"`{names[-1]}`"
        return f"{what} of `{short}`"
    return f"`{names[0]}` of `{short}`"


def axis_of(path: Path) -> str:
    return path[1 + LEVELS[path[0]].index("axis")]
