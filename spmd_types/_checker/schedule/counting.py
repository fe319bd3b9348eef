"""Telling where one step of a loop ends, from its updates alone."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

from ..._torch.private import next_node_number

_Round: TypeAlias = dict[int, weakref.ref[Any]]


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def _mark_of(optimizer: Any) -> Any:
    """Its first parameter, so that a new optimizer for the same model carries on for the old."""
    groups = (group["params"] for group in getattr(optimizer, "param_groups", ()))
    return next((parameters[0] for parameters in groups if parameters), optimizer)


def _round(marks: Iterable[Any]) -> _Round:
    return {id(mark): weakref.ref(mark) for mark in marks}


class OptimizerSteps:
    """A step has one update by each optimizer. It is over once the usual ones have made theirs.

    If one of them stays out, that shows only when another comes again. It keeps nothing alive.
    """

    def __init__(self) -> None:
        self.done = 0
        self._current: _Round = {}
        self._last: _Round = {}
        self._usual: _Round | None = None
        self._ended_at = -1

    def expect(self, optimizers: Iterable[Any]) -> None:
        """Say which ones the first step has. Otherwise it is over only when the second updates."""
        self._usual = _round(map(_mark_of, optimizers))

    def begin(self, optimizer: Any) -> int:
        """Returns the number of the step, from 1, of which this update is part."""
        mark = _mark_of(optimizer)
        if id(mark) in self._current or _has_lost_one(self._current):
            self._end_step()
            self._ended_at = -1
        if self._joins_last_step(mark):
            self._last |= _round([mark])
            self._usual = (self._usual or {}) | _round([mark])
            return self.done
        self._current |= _round([mark])
        return self.done + 1

    def end(self) -> None:
        if self._current and self._usual is not None and len(self._current) >= len(self._usual):
            awaited = self._usual.keys() - self._current.keys()
            if all(self._usual[key]() is None for key in awaited):
                self._end_step()

    def _joins_last_step(self, mark: Any) -> bool:
        """A new optimizer does, if no forward has run since that step seemed to end."""
        is_new = id(mark) not in self._last and not _has_lost_one(self._last)
        return is_new and not self._current and next_node_number() == self._ended_at

    def _end_step(self) -> None:
        both = {key: each for key, each in self._current.items() if key in self._last}
        self._usual, self._last, self._current = both or self._current, self._current, {}
        self.done, self._ended_at = self.done + 1, next_node_number()


def _has_lost_one(marks: _Round) -> bool:
    return any(reference() is None for reference in marks.values())


class StepsByHand:
    """Updates by hand cannot be seen unchecked, so steps are counted in backward passes."""

    def __init__(self) -> None:
        self.done = 0
        self.passes_in_step: int | None = None
        """As many as came before the first update."""
        self._passes = 0

    def begin_pass(self, follows_update: bool) -> None:
        if self.passes_in_step is None and follows_update and self._passes:
            self.passes_in_step = self._passes
        if self.is_update_next:
            self.done, self._passes = self.done + 1, 0
        self._passes += 1

    @property
    def is_update_next(self) -> bool:
        return self._passes == self.passes_in_step
