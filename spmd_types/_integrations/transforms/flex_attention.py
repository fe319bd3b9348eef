"""`flex_attention`: typed as attention is, and by what its `score_mod` and `mask_mod` capture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core.axis_types import R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.rules.local import axes_in_play
from ..._core.rules.sharding import DimMap, Stretch, Whole
from ..._core.tensor_type import UNKNOWN, Spec, TensorType
from ..._torch.arguments import tensors_in
from ..._torch.functorch import requires_grad
from ..._torch.private import DisableTorchFunction
from .. import sdk
from ..sdk import Scope
from .higher_order import rule_for_op
from .trace_body import BodyEffects, stand_in

_NAME = "flex_attention"
_POSITIONS = ("batch", "head", "query", "key")


class _Lookups(TorchFunctionMode):
    """Lets a mod index a table with one position, and sees that the two are sharded alike."""

    def __init__(self, scope: Scope, positions: Sequence[Tensor], spec: Spec) -> None:
        super().__init__()
        self._scope, self._positions, self._spec = scope, positions, spec
        self._rows: dict[int, tuple[Tensor, Spec]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **kwargs or {})
        table, index = args
        indices = list(index) if isinstance(index, (tuple, list)) else [index]
        if not tensors_in(indices) or not all(
            isinstance(at, int) or (isinstance(at, Tensor) and at.ndim == 0) for at in indices
        ):
            return func(*args)
        # An index without dims would be read as a number, which a fake tensor does not have.
        row = table[tuple(at[None] if isinstance(at, Tensor) else at for at in indices)][0]
        if not self._scope.local:
            with DisableTorchFunction():
                self._rows[id(row)] = row, self._remaining_spec(table, indices)
        return row

    def _remaining_spec(self, table: Tensor, indices: Sequence[Any]) -> Spec:
        typ = sdk.seen_on_mesh(self._scope, table) or UNKNOWN
        spec = self._rows[id(table)][1] if id(table) in self._rows else typ.spec
        if spec is None and (typ.open or typ.is_zero or V in typ.axes.values()):
            return ()
        spec = ((),) * table.ndim if spec is None else spec
        for entry, index in zip(spec, indices, strict=False):
            for at, position in enumerate(self._positions):
                differing = [a for a in {*entry} ^ {*self._spec[at]} if self._scope.is_global(a)]
                if index is position and differing:
                    self._refuse(table, _POSITIONS[at], differing[0], differing[0] in entry)
        return spec[len(indices) :]

    def _refuse(self, table: Tensor, position: str, axis: Any, shards_table: bool) -> None:
        sharded, whole = "that dim of {0}", f"the {position} dim"
        sharded, whole = (sharded, whole) if shards_table else (whole, sharded)
        conflict = Conflict(
            Code.SHARDINGS_DISAGREE,
            f"`{{op}}` looks {{0}} up by {position}, but `{{axis}}` shards {sharded} "
            f"and not {whole}",
            axis,
            [0],
            why="the positions that a mod is given count from 0 on each rank",
            help="shard the two alike, or add this rank's offset to the position",
        )
        sdk.refuse(self._scope, conflict, _NAME, [table])


def _dims(query: Tensor, key: Tensor, value: Tensor) -> DimMap:
    softmax = Whole("the softmax needs all of the keys")
    scores = Whole("the scores are sums over that dim")

    def leading(tensor: Tensor) -> list[Any]:
        sizes = zip(("batch", "head"), tensor.shape, strict=False)
        return [Stretch(label) if size == 1 else label for label, size in sizes]

    rows = ["batch", "head", "query"]
    inputs = [[*rows, scores], [*leading(key), softmax, scores], [*leading(value), softmax, "out"]]
    return DimMap(inputs, [[*rows, "out"]])


@rule_for_op(_NAME)
def _flex_attention(
    effects: BodyEffects,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> Any:
    scope, tensors = sdk.current_scope(), [query, key, value]
    differentiable, out, statistics = torch.is_grad_enabled(), UNKNOWN, UNKNOWN
    try:
        operands = sdk.operands_of(scope, tensors, differentiable)
        typ = sdk.infer(scope, operands, [frozenset({2})])
        spec = sdk.infer_sharded(scope, typ, operands, _dims(*tensors)).spec or ((),) * 4
        tracked = differentiable and (requires_grad(query) or requires_grad(key))
        score = stand_in(query, sdk.infer(scope, operands[:2], ()), (), tracked=tracked)
        same = TensorType.of(dict.fromkeys(axes_in_play(operands, scope.mesh_axes), R))
        positions = [stand_in(query.new_empty((), dtype=torch.int), same) for _ in _POSITIONS]
        lookups = _Lookups(scope, positions, (*spec[:3], ()))
        with sdk.enter(scope.replace(local=True)), sdk.live_mode(), lookups:
            mods = [score_mod(score, *positions, *score_buffers)]
            mods.append(block_mask[-1](*positions, *mask_buffers))
        blocks = tensors_in(block_mask)
        if not all(map(sdk.read, blocks)):
            sdk.unverified("a block mask was made while checking was off")
        tensors += [*tensors_in(mods), *(x for x in blocks if (t := sdk.read(x)) and t.axes)]
        operands = sdk.operands_of(scope, tensors, differentiable)
        out = sdk.infer(scope, operands, [frozenset({2})]).replace(spec=spec if any(spec) else None)
        statistics = sdk.infer(scope, [*operands[:2], *operands[3:]], ())
        statistics = statistics.replace(spec=spec[:3] if any(spec[:3]) else None)
        _require_sharded(scope, typ, operands)
    except Conflict as conflict:
        sdk.refuse(scope, conflict, _NAME, tensors)
        out = statistics = UNKNOWN
    tracked, rows = differentiable and any(map(requires_grad, tensors)), query.shape[:3]
    return (
        stand_in(query, out, (*rows, value.shape[3]), tracked=tracked),
        stand_in(query, statistics, rows, tracked=tracked),
        stand_in(query, statistics, rows, tracked=False),
    )


def _require_sharded(scope: Scope, inputs: TensorType, operands: Sequence[Any]) -> None:
    """Scores may differ between ranks only if the ranks hold different scores."""
    for at, operand in enumerate(operands[3:], 3):
        for axis, kind in operand.type.axes.items():
            if kind is V and scope.is_global(axis) and inputs.known(axis) not in (V, None):
                raise Conflict(
                    Code.SHARDINGS_DISAGREE,
                    "the scores or the mask of `{op}` are V on `{axis}`, which does not shard {0}",
                    axis,
                    [0, at],
                    why="each rank would compute a different attention for the same queries",
                    help="gather what the mod captures, or run this part under spmd.local()",
                )
