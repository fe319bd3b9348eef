"""The dim that `vmap`, `map` and `scan` take off their inputs and put back on their results."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Final

from torch import Tensor

from ..._core.axis_types import I, P, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh_axis import MeshAxis, outermost_first
from ..._core.rules.moves import Move
from ..._core.rules.sharding import DimMap, Stretch, propagate
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._torch.functorch import requires_grad
from .. import sdk
from ..sdk import Scope

_SHARDED_ON: Final = "_spmd_sharded_on"


class _Derived(sdk.Transient):
    """Marks a value computed from a shard, whose spec the local rules have dropped."""

    def __init__(self, axes: Sequence[MeshAxis]) -> None:
        self.axes = axes


def without_dim(typ: TensorType, dim: int) -> TensorType:
    spec = typ.spec and (*typ.spec[:dim], *typ.spec[dim + 1 :])
    return typ.replace(spec=spec if spec and any(spec) else None)


def with_dim(typ: TensorType, ndim: int, dim: int, entry: Sequence[MeshAxis] = ()) -> TensorType:
    """The type of a stack, along `dim`, of tensors that have `ndim` dims."""
    spec = [tuple(a for a in axes if a not in entry) for axes in typ.spec or ((),) * ndim]
    spec.insert(dim, tuple(entry))
    return typ.replace(spec=tuple(spec) if any(spec) else None)


class MappedDim(sdk.Observer):
    """One run of a body over the items of its inputs.

    An axis that shards the mapped dim is local in the body, which sees each item whole. As it
    cannot shard another dim of an item too, this follows the values that it does shard.
    """

    def __init__(self, scope: Scope, op: str, inputs: Sequence[tuple[Tensor, int]]) -> None:
        self.scope, self.op = scope, op
        types = [sdk.seen_on_mesh(scope, tensor) for tensor, _ in inputs]
        self.item_types = [t and without_dim(t, d) for t, (_, d) in zip(types, inputs, strict=True)]
        self.entry = self._shared_entry(inputs, types)
        """The global axes that shard the mapped dim."""
        self.item_axes = {*self.entry} | {
            axis
            for typ in filter(None, types)
            for axis, kind in typ.axes.items()
            if kind is V and (not scope.is_global(axis) or (typ.open and axis not in typ.sharded))
        }
        """The axes whose ranks may hold different items."""

    def wants(self, event: str) -> bool:
        return bool(self.entry) if event == "on_op" else super().wants(event)

    def _shared_entry(
        self, inputs: Sequence[tuple[Tensor, int]], types: Sequence[TensorType | None]
    ) -> tuple[MeshAxis, ...]:
        entries = [t.spec[d] for t, (_, d) in zip(types, inputs, strict=True) if t and t.spec]
        axes = outermost_first({a for entry in entries for a in entry if self.scope.is_global(a)})
        if not axes:
            return ()
        labels = [
            [_label(x, dim) if at == dim else (id(x), at) for at in range(x.ndim)]
            for x, dim in inputs
        ]
        try:
            spec = propagate(DimMap(labels, [["item"]]), types, axes)[0].spec
        except Conflict as conflict:
            sdk.refuse(self.scope, conflict, self.op, [tensor for tensor, _ in inputs])
            return axes
        return spec[0] if spec else ()

    def in_body(self) -> contextlib.AbstractContextManager[None]:
        scope = self.scope
        if not self.item_axes:
            return sdk.enter(scope)
        if self.entry and scope.mesh is None:
            scope = scope.replace(local=True)
        elif self.entry and scope.mesh is not None:
            local_axes = outermost_first({*scope.mesh.local_axes, *self.entry})
            scope = scope.replace(mesh=dataclasses.replace(scope.mesh, local_axes=local_axes))
        return sdk.observing(scope, self)

    def stacked(self, item: Tensor, dim: int) -> TensorType | None:
        """The type of all the values that the body returns as `item`."""
        typ = sdk.seen_on_mesh(self.scope, item)
        if typ is None:
            return None
        if axes := self._sharded_on(item):
            self._refuse(self.op, axes[0], item)
            return UNKNOWN
        # Even a value that is the same for all items is stacked only for this rank's own.
        equal = (R,) if requires_grad(item) else (R, I)
        typ = typ.with_axes({axis: V for axis in self.entry if typ.known(axis) in equal})
        typ = with_dim(typ, item.ndim, dim, self.entry)
        lost = self.entry and self.scope.mesh is None and V in typ.axes.values()
        return typ.replace(open=True) if lost else typ

    def _sharded_on(self, value: Any) -> list[MeshAxis]:
        typ, derived = sdk.read(value) or UNKNOWN, getattr(value, _SHARDED_ON, None)
        found = [*typ.sharded, *(derived.axes if isinstance(derived, _Derived) else ())]
        return [a for a in self.entry if a in found and typ.known(a) is V and not typ.is_zero]

    def _is_item(self, value: Any, axis: MeshAxis) -> bool:
        typ = sdk.read(value) or UNKNOWN
        return typ.known(axis) is V and not typ.is_zero and axis not in self._sharded_on(value)

    def on_op(self, name: str, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        for operand in operands:
            for axis in self._sharded_on(operand):
                if any(self._is_item(other, axis) for other in operands):
                    return self._refuse(name, axis, operand)
        if axes := [axis for operand in operands for axis in self._sharded_on(operand)]:
            for output in outputs:
                setattr(output, _SHARDED_ON, _Derived(axes))
        return None

    def before_move(self, move: Move, x: Tensor) -> None:
        if move.axis in self.entry and self._is_item(x, move.axis) and move.dst is not V:
            conflict = Conflict(
                Code.NEEDS_WHOLE_DIM,
                f"`{{op}}` takes {{0}} over `{{axis}}`, which shards the dim that `{self.op}` "
                "maps over",
                move.axis,
                [0],
                why="it would combine unrelated items, one from each rank",
                help=f"call it on the result of `{self.op}`",
            )
            sdk.refuse(self.scope, conflict, move.op, [x])

    def after_move(self, move: Move, x: Tensor, result: Tensor) -> None:
        if axes := self._sharded_on(x):
            setattr(result, _SHARDED_ON, _Derived(axes))

    def around_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Each item has its own loss, and so its own gradient, which is not a share."""
        scope = sdk.current_scope()
        types = [sdk.own_type(root) or UNKNOWN for root in roots]
        axes = {axis for axis in self.item_axes if all(typ.known(axis) is V for typ in types)}
        if not axes:
            return run()
        with sdk.enter(sdk.with_own_losses(scope, axes)):
            grads = run()
        for grad in grads or ():
            if (typ := sdk.own_type(grad)) is not None:
                typ = typ.with_axes({a: V for a in axes if typ.known(a) is P})
                is_placed = not any(map(scope.is_global, axes))
                sdk.stamp(grad, typ if is_placed else typ.replace(spec=None, open=True))
        return grads

    def _refuse(self, op: str, axis: MeshAxis, shard: Tensor) -> None:
        conflict = Conflict(
            Code.SHARDINGS_DISAGREE,
            f"`{{op}}` takes {{0}}, which `{{axis}}` shards, but `{{axis}}` also shards the dim "
            f"that `{self.op}` maps over",
            axis,
            [0],
            why="each item would meet only the piece of {0} that is on its own rank",
            help='gather it first: all_gather(x, "{axis}", src=S(dim), dst=R)',
        )
        sdk.refuse(self.scope, conflict, op, [shard])


def _label(tensor: Tensor, dim: int) -> Any:
    return Stretch("item") if tensor.stride(dim) == 0 else "item"
