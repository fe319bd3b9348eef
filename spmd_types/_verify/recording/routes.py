"""Deciding whether a gradient should flow back into an operand, and by which route.

Mostly autograd says so. It does not inside a Function's forward, nor for the parts of a DTensor,
nor behind a raw collective: there we follow what depends on the weights ourselves.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._runtime.tags import Transient
from ..._torch.frames import own_code_location
from ..._torch.private import AccumulateGrad
from ..tape import DIRECT, GapEntry, Source
from .weights import Weights
from .writer import TapeWriter, is_real_valued, local_part

_ROUTE: Final = "_spmd_route"


class _RouteTag(Transient):
    __slots__ = ("route",)

    def __init__(self, route: int | None) -> None:
        self.route = route


class Known(NamedTuple):
    tensor: Tensor
    route: int | None
    version: int
    """Of its storage. A later write makes it depend on what was written."""


@dataclass(slots=True, eq=False)
class Body:
    """The forward of a Function, or one op on a wrapper such as a DTensor."""

    outer: Body | None
    is_function: bool
    tensors: dict[int, Known] = field(default_factory=dict)
    """The routes of its inputs and of their views, by address."""
    input_storages: dict[int, int] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)
    blank: set[int] = field(default_factory=set)
    """Storages that were allocated, and that no op has filled."""
    communicates: bool = False
    is_opaque: bool = False
    runs_callable: Any = None
    """The code of the forward, if it is handed a function to run, as a checkpoint's is."""
    cuts: int = 0
    """How many `no_grad` blocks that function has entered."""


class _ThreadBody(threading.local):
    body: Body | None = None


class Routes:
    def __init__(self, writer: TapeWriter, weights: Weights) -> None:
        self._writer, self._weights = writer, weights
        self.thread = _ThreadBody()

    def route_of(self, tensor: Tensor) -> int | None:
        body = self.thread.body
        if not is_real_valued(tensor) or (body.cuts if body else not torch.is_grad_enabled()):
            return None
        local = local_part(tensor)
        notes, tag = self._writer.notes(local), tensor.__dict__.get(_ROUTE)
        enclosing = body
        while enclosing is not None:
            known = enclosing.tensors.get(id(tensor))
            if known and known.version == notes.version:
                return known.route
            if notes.number in enclosing.written:
                return DIRECT
            if not enclosing.is_function:
                return None
            enclosing = enclosing.outer
        if isinstance(tag, _RouteTag) and not (tag.route is None and tensor.requires_grad):
            return tag.route
        if tensor.requires_grad:
            return self._route_by_autograd(tensor, local)
        if body is not None and notes.number in body.input_storages:
            return body.input_storages[notes.number]
        return DIRECT if notes.live_in == self._writer.rounds else None

    def source(self, tensor: Tensor) -> Source:
        route = self.route_of(tensor)
        return Source(self._writer.region(local_part(tensor)), route)

    def _route_by_autograd(self, tensor: Tensor, local: Tensor) -> int:
        base = tensor._base
        owner = base if base is not None and base.requires_grad else tensor
        if owner.is_leaf:
            return self._weights.route_to(owner)
        notes = self._writer.notes(local)
        if not notes.is_derived:
            notes.is_derived = True
            assert owner.grad_fn is not None
            reason = f"`{owner.grad_fn.name()}` has no derivative that can be taken here"
            behind = [self.source(leaf) for leaf in leaves_behind(owner.grad_fn)]
            region = self._writer.region(local)
            whole = region._replace(shape=(region.capacity,), strides=(1,), offset=0)
            self._writer.add(GapEntry(whole, behind, reason, own_code_location()))
        return DIRECT

    def derived(self, outputs: Iterable[Tensor], *, unseen: bool) -> None:
        """These now depend on weights. If `unseen`, autograd will not know."""
        body = self.thread.body
        for output in outputs:
            notes = self._writer.notes(output)
            notes.is_derived, notes.own_value = True, None
            notes.version += 1
            if body is not None:
                body.written.add(notes.number)
            elif unseen and not output.requires_grad:
                notes.live_in = self._writer.rounds

    def viewed(self, base: Tensor, views: Iterable[Tensor], *, cuts: bool) -> None:
        """A view goes by its base's route, unless it `cuts`, as a `detach` that is meant does."""
        body, tag = self.thread.body, base.__dict__.get(_ROUTE)
        known = body.tensors.get(id(base)) if body else None
        for view in views:
            if body is not None and (known or cuts):
                kept = known._replace(tensor=view) if known and not cuts else None
                body.tensors[id(view)] = kept or self._known(view, None)
            elif cuts:
                if self._writer.notes(local_part(view)).live_in == self._writer.rounds:
                    view.__dict__[_ROUTE] = _RouteTag(None)
            elif tag is not None:
                view.__dict__[_ROUTE] = tag

    def divert(self, output: Tensor, route: int) -> None:
        """A Function has returned a view of its input, whose gradient must pass through it."""
        output.__dict__[_ROUTE] = _RouteTag(route)
        if self.thread.body is not None:
            self.thread.body.tensors[id(output)] = self._known(output, route)

    def enter(self, inputs: Iterable[tuple[Tensor, int | None]], *, is_function: bool) -> Body:
        body = self.thread.body = Body(self.thread.body, is_function)
        for tensor, route in inputs:
            inner = local_part(tensor)
            for each in (tensor, getattr(tensor, "_local_tensor", tensor), inner):
                body.tensors[id(each)] = self._known(each, route)
            if route is not None and is_function:
                body.input_storages[self._writer.notes(inner).number] = route
        return body

    def _known(self, tensor: Tensor, route: int | None) -> Known:
        return Known(tensor, route, self._writer.notes(local_part(tensor)).version)

    def leave(self, body: Body) -> None:
        outer = self.thread.body = body.outer
        if outer is not None:
            outer.written |= body.written
            outer.communicates |= body.communicates


def leaves_behind(start: Any) -> list[Tensor]:
    nodes, seen = [start], {start}
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return [node.variable for node in nodes if type(node) is AccumulateGrad]
