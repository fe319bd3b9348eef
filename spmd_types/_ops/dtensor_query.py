"""Ask DTensor how an operation that has no rule of ours treats a sharded dim."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from .._core.mesh_axis import MeshAxis
from .._core.rules.sharding import DimMap, Sharding, propagate
from .._core.tensor_type import TensorType
from .._runtime.scalar import plain
from .._torch.arguments import leaves
from .._torch.private import DisableTorchFunction
from .op import BoundCall


def query(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    call: BoundCall,
    types: Sequence[TensorType | None],
    axes: Sequence[MeshAxis],
) -> list[Sharding] | None:
    """The sharding of each of `call.outputs`, or None if DTensor has no answer that we can use.

    `types` has an entry for each of `call.operands`, and each of `axes` shards one of them.
    """
    inputs: list[list[Hashable] | None] = [
        [None] * value.ndim if isinstance(value, torch.Tensor) else None
        for _, value in call.operands
    ]
    outputs: list[list[Hashable]] = [[None] * tensor.ndim for tensor in call.outputs]
    summed = set()
    for axis in axes:
        sharded = {at: t.sharded[axis] for at, t in enumerate(types) if t and axis in t.sharded}
        dims = {id(call.operands[at].value): dim for at, dim in sharded.items()}
        answer = _ask(func, args, kwargs, dims, axis.size(), call.outputs)
        if answer is None:
            return None
        label = tuple(sharded.items())
        places = [(inputs[at], dim) for at, dim in sharded.items()]
        places += [(out, dim) for out, dim in zip(outputs, answer, strict=True) if dim is not None]
        for labels, dim in places:
            if labels is None or labels[dim] not in (None, label):
                return None
            labels[dim] = label
        if None in answer:
            summed.add(label)
    return propagate(DimMap(inputs, outputs, frozenset(summed)), types, axes)


def _ask(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dims: Mapping[int, int],
    size: int,
    outputs: Sequence[torch.Tensor],
) -> list[int | None] | None:
    """The dim that one axis shards in each output, with None for a pending sum."""
    with _quietly():
        dtensor = importlib.import_module("torch.distributed.tensor")
        utils = importlib.import_module("torch.distributed.tensor._utils")

        def distribute(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return plain(value)
            piece = torch.empty(value.shape, dtype=value.dtype, device="meta")
            placement = dtensor.Shard(dims[id(value)]) if id(value) in dims else dtensor.Replicate()
            return dtensor.DTensor.from_local(piece, _mesh(size), [placement], run_check=False)

        try:
            args, kwargs = tree_map(distribute, (tuple(args), {**kwargs}))
            kwargs.pop("out", None)
            with utils.ExplicitRedistributionContext(strict=True):
                results = [r for r in leaves(func(*args, **kwargs)) if isinstance(r, torch.Tensor)]
        except Exception:  # DTensor refuses in many ways, and fails on some valid programs too.
            return None
        if len(results) != len(outputs):
            return None
        answer = []
        for result, output in zip(results, outputs, strict=True):
            if (
                not isinstance(result, dtensor.DTensor)
                or result._local_tensor.shape != output.shape
            ):
                return None
            (placement,) = result.placements
            if type(placement) is dtensor.Shard:
                answer.append(placement.dim)
            elif type(placement) is dtensor.Partial and placement.reduce_op == "sum":
                answer.append(None)
            else:
                return None
        return answer


@functools.cache
def _mesh(size: int) -> DeviceMesh:
    return DeviceMesh("cpu", torch.arange(size, device="cpu"), _init_backend=False, _rank=0)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Out of sight of the user's modes, autograd, warnings and logs."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            _disable_current_modes(),
            DisableTorchFunction(),
            torch.no_grad(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
