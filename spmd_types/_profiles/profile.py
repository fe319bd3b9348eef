"""What is known of a program: a tree of names, whose leaves are sets of observations.

Joining is the union of those sets, so no order of ranks, steps or runs matters. A set is read as a
type only when it is used: an empty one is not yet known, and one with rival words is a conflict.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

Words: TypeAlias = frozenset[str]
Tree: TypeAlias = Mapping[str, Any]
Path: TypeAlias = tuple[str, ...]

EQUAL: Final = "equal"
"""The same on all ranks, with no gradient to tell R from I."""
TYPES: Final = ("R", "I", "V", "P", EQUAL)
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

_MAIN: Final = "__main__."
_POSITION: Final = re.compile(r"(?<![^.])\d+(?=:)|(?<=\[)\d+(?=\])")


@dataclass(frozen=True)
class Profile:
    axes: frozenset[str] = frozenset()
    """The axes on which ranks were compared."""
    tree: Tree = field(default_factory=dict)

    @staticmethod
    def of(axes: Iterable[str], entries: Iterable[tuple[Path, Iterable[str] | None]]) -> Profile:
        """An entry with None for its words only says that its path exists."""
        tree: dict[str, Any] = {}
        for path, words in entries:
            node = tree
            for name in path if words is None else path[:-1]:
                node = node.setdefault(name, {})
            if words is not None:
                node[path[-1]] = union([node.get(path[-1], ()), words])
        return Profile(frozenset(axes), tree)

    def section(self, name: str) -> Tree:
        found: Tree = self.tree.get(name, {})
        return found

    def conflicts(self) -> list[tuple[Path, Words]]:
        """A module may be called with different types, so inputs have no conflicts."""
        return [
            (path, words)
            for path, words in entries(self.tree)
            if words and len(words) > 1
            if path[0] != "inputs" and path[-1] not in (IN_FORWARD, IN_BACKWARD)
        ]


def union(sets: Iterable[Iterable[str]]) -> Words:
    words = frozenset[str]().union(*sets)
    return words - {EQUAL} if words & {"R", "I"} else words


def entries(tree: Tree, above: Path = ()) -> Iterator[tuple[Path, Words | None]]:
    for name, node in sorted(tree.items()):
        if isinstance(node, frozenset):
            yield (*above, name), node
        elif node:
            yield from entries(node, (*above, name))
        else:
            yield (*above, name), None


def join(profiles: Sequence[Profile]) -> Profile:
    return Profile.of(
        (axis for each in profiles for axis in each.axes),
        (entry for each in profiles for entry in entries(each.tree)),
    )


def joined(trees: Iterable[Tree]) -> Tree:
    return join([Profile(tree=tree) for tree in trees]).tree


def only(words: Words | None) -> str | None:
    """The one word of a set that is neither unknown nor a conflict."""
    return next(iter(words)) if words and len(words) == 1 else None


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
