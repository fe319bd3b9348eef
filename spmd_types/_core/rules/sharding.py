"""The global rules: how a sharding follows the dims of an operation, written as labels."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..axis_types import P, V
from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict, SpmdTypeError, verbatim
from ..mesh_axis import MeshAxis
from ..tensor_type import Spec, TensorType


@dataclass(frozen=True)
class Whole:
    """An input dim that must not be sharded."""

    why: str = "it needs all of that dim"
    help: str | None = None
    error_class: type[SpmdTypeError] = SpmdTypeError


@dataclass(frozen=True)
class Stretch:
    """An input dim with one value: the dim `label` if it is sharded, and a broadcast if not."""

    label: Hashable


@dataclass(frozen=True)
class Merged:
    """An output dim made of several input dims, outermost first. Any of them may be sharded."""

    labels: tuple[Hashable, ...]


Labels: TypeAlias = Sequence[Hashable]
"""One label for each dim. Dims with equal labels are the same dim; None is tied to no other."""


class DimMap(NamedTuple):
    """An operation's dims, in the style of einsum."""

    inputs: Sequence[Labels | None]
    """One entry for each operand; None for a number."""
    outputs: Sequence[Labels]
    summed: frozenset[Hashable] = frozenset()
    """Labels that are summed over. Sharding one makes the outputs that lack it P."""
    addends: frozenset[int] = frozenset()
    """Operands that are added after that sum, as a bias is."""
    byproducts: frozenset[int] = frozenset()
    """Outputs, such as a seed, that are no piece of anything."""


class Sharding(NamedTuple):
    """What the global rules say of one output."""

    spec: Spec | None
    partial: frozenset[MeshAxis] = frozenset()


def require_specs(types: Sequence[TensorType | None], axes: Iterable[MeshAxis]) -> None:
    """Every V on one of the global `axes` must say which dim it shards."""
    for axis in axes:
        for at, typ in enumerate(types):
            if typ and typ.known(axis) is V and axis not in typ.sharded and not typ.is_zero:
                raise Conflict(
                    Code.MISSING_SPEC,
                    "`{op}` takes {0}, which is V on `{axis}` but does not say "
                    "which dim is sharded",
                    axis,
                    [at],
                    help='declare it with assert_type(x, {{"{axis}": S(dim)}}), '
                    "or run this part under spmd.local()",
                )


def propagate(
    dims: DimMap, types: Sequence[TensorType | None], axes: Sequence[MeshAxis]
) -> list[Sharding]:
    """The sharding of each output on `axes`, which shard some operand. Raises a `Conflict`."""
    labels = {axis: _sharded_label(dims, types, axis) for axis in axes}
    order = {label: _nesting(types, labels, label) for label in labels.values()}
    shardings = []
    for at, output in enumerate(dims.outputs):
        if at in dims.byproducts:
            shardings.append(Sharding(None))
            continue
        groups = [dim.labels if isinstance(dim, Merged) else (dim,) for dim in output]
        gone = [axis for axis, label in labels.items() if not any(label in g for g in groups)]
        for axis in gone:
            if labels[axis] not in dims.summed:
                raise _needs_whole_dim(Whole(), types, axis)
        spec = tuple(tuple(a for label in group for a in order.get(label, ())) for group in groups)
        shardings.append(Sharding(spec if any(spec) else None, frozenset(gone)))
    return shardings


def _sharded_label(dims: DimMap, types: Sequence[TensorType | None], axis: MeshAxis) -> Hashable:
    """The one label that `axis` shards, once every operand is seen to agree."""
    operands = [
        (at, typ, labels)
        for at, (typ, labels) in enumerate(zip(types, dims.inputs, strict=True))
        if typ is not None and labels is not None
    ]
    sharded: dict[int, Hashable] = {}
    for at, typ, labels in operands:
        if axis in typ.sharded:
            label = labels[typ.sharded[axis]]
            if label is None or isinstance(label, Whole):
                raise _needs_whole_dim(label or Whole(), types, axis, at)
            sharded[at] = label.label if isinstance(label, Stretch) else label
    first, label = next(iter(sharded.items()))
    for at, typ, labels in operands:
        if at in sharded:
            if sharded[at] != label or sum(dim in (label, Stretch(label)) for dim in labels) > 1:
                raise _disagreement(types, axis, first, at)
        elif typ.is_zero or typ.known(axis) is None:
            continue
        elif label in labels and axis not in typ.literal:
            raise _disagreement(types, axis, first, at)
        elif at in dims.addends and label in dims.summed and typ.known(axis) is not P:
            raise Conflict(
                Code.PARTIAL_AFFINE,
                "`{op}` sums over a dim of {0} that `{axis}` shards, and adds {1} in the same call",
                axis,
                [first, at],
                why="every rank would add it, so the sum would count it once for each rank",
                help='add it after all_reduce(x, "{axis}", src=P, dst=R)',
            )
    return label


def _nesting(
    types: Sequence[TensorType | None], labels: dict[MeshAxis, Hashable], label: Hashable
) -> tuple[MeshAxis, ...]:
    """The axes that shard `label`, in the order that the operands agree on."""
    axes = [axis for axis, sharded in labels.items() if sharded == label]
    orders = {
        at: nested
        for at, typ in enumerate(types)
        for entry in (typ and typ.spec) or ()
        if (nested := tuple(axis for axis in entry if axis in axes))
    }
    if len(set(orders.values())) > 1:
        raise Conflict(
            Code.SHARDINGS_DISAGREE,
            "the operands of `{op}` do not agree on where `{axis}` nests among the axes of a dim",
            axes[0],
            list(orders),
            help="give them the same PartitionSpec entry for that dim",
        )
    return next(iter(orders.values()))


def _needs_whole_dim(
    whole: Whole, types: Sequence[TensorType | None], axis: MeshAxis, at: int | None = None
) -> Conflict:
    sharded = {at: typ.sharded[axis] for at, typ in enumerate(types) if typ and axis in typ.sharded}
    at = next(iter(sharded)) if at is None else at
    gather = f'gather it first: all_gather(x, "{{axis}}", src=S({sharded[at]}), dst=R)'
    return Conflict(
        Code.NEEDS_WHOLE_DIM,
        f"`{{op}}` cannot run on pieces of dim {sharded[at]} of {{0}}, which `{{axis}}` shards",
        axis,
        [at],
        why=verbatim(whole.why),
        help=whole.help or gather,
        error_class=whole.error_class,
    )


def _disagreement(
    types: Sequence[TensorType | None], axis: MeshAxis, first: int, second: int
) -> Conflict:
    left, right = (typ.label(axis) for typ in (types[first], types[second]) if typ)
    return Conflict(
        Code.SHARDINGS_DISAGREE,
        f"`{{op}}` takes {{0}}, which is {left} on `{{axis}}`, and {{1}}, which is {right}; "
        "their pieces do not line up",
        axis,
        [first, second],
        help='shard them alike with redistribute(x, "{axis}", src=..., dst=...)',
    )
