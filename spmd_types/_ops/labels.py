"""The vocabulary in which the tables write their dims rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from .._core.rules.sharding import DimMap, Labels, Stretch, Whole
from .._torch.arguments import leaves
from .op import BoundCall

Rule: TypeAlias = Callable[[BoundCall], DimMap | None]
Labeller: TypeAlias = Labels | Callable[[torch.Tensor], Labels]

WHOLE = Whole()
BROADCAST = Whole(
    "its piece has size 1 and is broadcast, but the full-size dim is longer and would not be"
)
MEAN = Whole(
    "each rank would divide by the size of its own piece, which differs from the mean that "
    "the model takes in one process",
    help="take the sum, which is P, and divide it by the count over all ranks",
)


def relate(
    call: BoundCall,
    inputs: Mapping[str, Labeller],
    *outputs: Labeller,
    summed: Iterable[Hashable] = (),
    addends: str = "",
) -> DimMap | None:
    """Label a call's operands by parameter. One that is left out must not be sharded.

    The last of `outputs` stands for all the rest. Labels that do not fit give None.
    """
    labelled: list[Labels | None] = []
    for param, value in call.operands:
        if not isinstance(value, torch.Tensor):
            labelled.append(None)
            continue
        labels = _apply(inputs.get(param, [WHOLE] * value.ndim), value)
        if len(labels) != value.ndim:
            return None
        labelled.append(stretch_expanded(labels, value))
    results = []
    for at, tensor in enumerate(call.outputs):
        labels = _apply(outputs[min(at, len(outputs) - 1)], tensor)
        # The output of an in-place view, such as `unsqueeze_`, may still have its old shape.
        if len(labels) != tensor.ndim and not call.op.view:
            return None
        results.append([None if isinstance(label, Whole) else label for label in labels])
    added = (at for at, operand in enumerate(call.operands) if operand.param in addends.split())
    return DimMap(labelled, results, frozenset(summed), frozenset(added))


def _apply(labeller: Labeller, tensor: torch.Tensor) -> Labels:
    return labeller(tensor) if callable(labeller) else labeller


def stretch_expanded(labels: Labels, tensor: torch.Tensor) -> Labels:
    """`cls_token.expand(batch, -1, -1)` is a broadcast, though it is as long as the local batch."""
    if tensor.layout is not torch.strided or 0 not in tensor.stride():
        return labels
    return [
        label if stride or label is None or isinstance(label, (Whole, Stretch)) else Stretch(label)
        for label, stride in zip(labels, tensor.stride(), strict=True)
    ]


def aligned(shape: Sequence[int], full: Sequence[int], labels: Labels) -> list[Hashable]:
    """The labels of `shape`, when it is broadcast to `full`, whose dims are `labels`."""
    result: list[Hashable] = []
    for size, length, label in zip(shape[::-1], full[::-1], labels[::-1], strict=False):
        if label is None or isinstance(label, Whole) or size != 1:
            result.append(label)
        else:
            result.append(Stretch(label) if length == 1 else BROADCAST)
    return [WHOLE] * (len(shape) - len(result)) + result[::-1]


def broadcast_shape(shapes: Iterable[Sequence[int]]) -> list[int]:
    full: list[int] = []
    for shape in shapes:
        full[:0] = [1] * (len(shape) - len(full))
        for dim in range(-len(shape), 0):
            if shape[dim] != 1:
                full[dim] = shape[dim]
    return full


def broadcast(call: BoundCall, params: str = "") -> tuple[dict[str, Labeller], range]:
    """Labels for operands (by default all) that are broadcast together, and for their shape."""
    names = params.split() or [operand.param for operand in call.operands]
    full = broadcast_shape(tensor.shape for tensor in call.tensors(names))
    dims = range(len(full))
    return dict.fromkeys(names, lambda tensor: aligned(tensor.shape, full, dims)), dims


def chosen(dims: Any, ndim: int) -> list[int]:
    """The dims that an argument names, counted from the front. None names all of them."""
    if dims is None:
        return list(range(ndim))
    return [int(dim) % ndim for dim in leaves(dims)] if ndim else []


def without(ndim: int, dims: Any, whole: Whole = WHOLE) -> list[Hashable]:
    """Each dim labelled by its position, but for `dims`, which must be whole."""
    needed = chosen(dims, ndim)
    return [whole if dim in needed else dim for dim in range(ndim)]


def padded(labels: Labels) -> Labeller:
    """`labels` for the leading dims, and as many whole dims as there are left."""
    return lambda tensor: [*labels, *[WHOLE] * (tensor.ndim - len(labels))]


def unsharded(why: Whole = WHOLE) -> Rule:
    """The rule of an operation that needs all of every operand."""

    def rule(call: BoundCall) -> DimMap | None:
        inputs = {o.param: lambda tensor: [why] * tensor.ndim for o in call.operands}
        return relate(call, inputs, padded(()))

    return rule


def elementwise(call: BoundCall) -> DimMap | None:
    # A tensor that is overwritten is no operand, but the others are broadcast to its shape.
    names = [operand.param for operand in call.operands] + ["input"] * call.op.overwrites
    inputs, dims = broadcast(call, " ".join(names))
    return relate(call, inputs, lambda tensor: dims[len(dims) - tensor.ndim :])


def along(default: Any = None, param: str = "dim", *, others: str = "", why: Whole = WHOLE) -> Rule:
    """The rule of an operation that works along the dims in `param`, and keeps the rest.

    `others` are parameters that have the same dims as `input`.
    """

    def rule(call: BoundCall) -> DimMap | None:
        labels = without(call["input"].ndim, call.get(param, default), why)
        return relate(call, dict.fromkeys(["input", *others.split()], labels), labels)

    return rule


def reduced(
    call: BoundCall, inputs: Mapping[str, Labeller], ndim: int, dims: Any, why: Whole | None
) -> DimMap | None:
    """Reduce `dims` of operands labelled by position. With no `why`, the reduction is a sum."""
    gone = chosen(dims, ndim)

    def refusing(labeller: Labeller) -> Labeller:
        def labels(tensor: torch.Tensor) -> Labels:
            given = _apply(labeller, tensor)
            return [why if getattr(dim, "label", dim) in gone else dim for dim in given]

        return labels if why else labeller

    def output(tensor: torch.Tensor) -> Labels:
        kept = without(ndim, gone)
        return kept if tensor.ndim == ndim else [dim for dim in kept if dim is not WHOLE]

    inputs = {name: refusing(labeller) for name, labeller in inputs.items()}
    return relate(call, inputs, output, summed=() if why else gone)


def batched(**core: int) -> Rule:
    """The rule of an operation on the last `core[param]` dims of its operands.

    The dims before those are broadcast together, and lead each output.
    """

    def rule(call: BoundCall) -> DimMap | None:
        shapes = {}
        for name, count in core.items():
            for tensor in call.tensors([name]):
                shapes[name] = tensor.shape[: max(tensor.ndim - count, 0)]
        full = broadcast_shape(shapes.values())
        dims = range(len(full))
        inputs = {name: padded(aligned(shape, full, dims)) for name, shape in shapes.items()}
        # An output that was not asked for, such as U in `svd(compute_uv=False)`, has no batch.
        return relate(call, inputs, padded(dims)) if _all_lead_with(call, full) else None

    return rule


def _all_lead_with(call: BoundCall, shape: list[int]) -> bool:
    return all(list(tensor.shape[: len(shape)]) == shape for tensor in call.outputs)


def leading(count: int) -> Rule:
    """The rule of an operation that treats the first `count` dims of `input` as a batch."""
    return lambda call: relate(call, {"input": padded(range(count))}, padded(range(count)))
