"""What the linter knows about a value, and about all variables at one point of a program."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Final, TypeAlias

from ..._core.axis_types import AxisType
from ..source.scopes import LexicalScope
from .axes import EVERY_AXIS, Axis

NOT_CONSTANT: Final = object()
Memory: TypeAlias = frozenset[object]
Place: TypeAlias = tuple[LexicalScope | None, str]
"""A variable, or a dotted path from one, and the scope that owns it."""


@dataclass(frozen=True)
class Fact:
    """A tensor's type on one axis."""

    kind: AxisType
    origin: ast.Call = field(compare=False)
    raw: str | None = None
    """If no annotation is behind it: the reduction, or else the collective, that made it R."""


@dataclass(frozen=True)
class StaticValue:
    """Whatever is left out is not known."""

    memory: Memory = frozenset()
    """Values that have an element of this in common may be the same tensor, or views of one."""
    facts: Mapping[Axis, Fact] = field(default_factory=dict)
    gradless: bool = False
    constant: object = NOT_CONSTANT
    axis: Axis | None = None
    """The axis that it names, if it is used as one."""
    items: tuple[StaticValue, ...] | None = None
    keys: tuple[StaticValue, ...] | None = None
    """For a dict, whose values are `items`."""

    def on(self, axis: Axis | None) -> Fact | None:
        return self.facts.get(axis or EVERY_AXIS) or self.facts.get(EVERY_AXIS)

    @property
    def is_typed(self) -> bool:
        return bool(self.facts) or any(item.is_typed for item in self.items or ())

    @property
    def is_raw(self) -> bool:
        raw = any(fact.raw for fact in self.facts.values())
        return raw or any(item.is_raw for item in self.items or ())

    def blurred(self) -> StaticValue:
        """What is left of it once its contents may have changed."""
        if not self.facts and self.items is None:
            return self
        return StaticValue(self.memory, axis=self.axis)

    def join(self, other: StaticValue) -> StaticValue:
        """What holds whichever of the two it is."""
        if self is other:
            return self
        facts = {axis: fact for axis, fact in self.facts.items() if other.facts.get(axis) == fact}
        items = None
        alike = self.keys == other.keys and len(self.items or ()) == len(other.items or ())
        if alike and self.items is not None and other.items is not None:
            items = tuple(map(StaticValue.join, self.items, other.items))
        return StaticValue(
            self.memory | other.memory,
            facts,
            self.gradless or other.gradless,
            self.constant if self.constant == other.constant else NOT_CONSTANT,
            self.axis if self.axis == other.axis else None,
            items,
            None if items is None else self.keys,
        )


UNKNOWN: Final = StaticValue()


def memory_of(values: Iterable[StaticValue]) -> Memory:
    return frozenset().union(*(value.memory for value in values))


@dataclass
class State:
    values: dict[Place, StaticValue] = field(default_factory=dict)
    conditions: int = field(default=0, compare=False)
    """How many undecided tests lie on the way here."""

    def fork(self, conditions: int = 0) -> State:
        return State(dict(self.values), self.conditions + conditions)

    def forget(self, affected: Callable[[Place, StaticValue], object]) -> None:
        for place, value in self.values.items():
            if (value.facts or value.items is not None) and affected(place, value):
                self.values[place] = value.blurred()

    def overwrite(self, memory: Memory) -> None:
        self.forget(lambda _, value: not memory.isdisjoint(value.memory))

    def store(self, memory: Memory, container: Memory) -> None:
        """From now on, what changes `container` may change `memory`."""
        for place, value in self.values.items():
            if not memory.isdisjoint(value.memory):
                self.values[place] = replace(value, memory=value.memory | container)

    def drop(self, affected: Callable[[Place], object]) -> None:
        for place in list(filter(affected, self.values)):
            del self.values[place]


def join(states: Iterable[State | None]) -> State | None:
    """What holds on all of these paths. None stands for a path that nothing takes."""
    reached = [state for state in states if state is not None]
    if not reached:
        return None
    values = dict(reached[0].values)
    for state in reached[1:]:
        for place in values.keys() | state.values.keys():
            mine, other = values.get(place, UNKNOWN), state.values.get(place, UNKNOWN)
            if mine is not other:
                values[place] = mine.join(other)
    return State(values, max(state.conditions for state in reached))
