"""The calls that communicate or convert, and how their arguments are laid out."""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, V
from ..._core.rules.transitions import REDUCTIONS
from ..source.scopes import Scope, current_name, last_name


class Family(enum.Enum):
    TYPED = "spmd_types"
    RULE = "spmd_types.rules"
    RAW = "torch.distributed"
    FUNCTIONAL = "torch.distributed._functional_collectives"
    DIFFERENTIABLE = "torch.distributed.nn"


class Collective(NamedTuple):
    family: Family
    op: str
    """What it does, in the words of the table of transitions where that has them."""
    parameters: tuple[str, ...]
    """Those that can be given by position. `x` is the input, and `out` a buffer to fill."""
    src: PerMeshAxisSpmdType | None = None
    dst: PerMeshAxisSpmdType | None = None

    @property
    def communicates(self) -> bool:
        """Whether all ranks of the group must make the call."""
        return self.family is not Family.RULE and self.op not in _ALONE


_ALONE: Final = ("convert", "reinterpret", "redistribute", "send", "recv", "isend", "irecv")
MAKE_EQUAL: Final = ("all_reduce", "broadcast", "all_gather")
SUMS: Final = REDUCTIONS | {"reduce"}

_TYPED: Final = {
    "all_reduce": ("all_reduce", P, None),
    "all_gather": ("all_gather", V, None),
    "reduce_scatter": ("reduce_scatter", P, V),
    "all_to_all": ("all_to_all", V, V),
    "convert": ("convert", None, None),
    "reinterpret": ("reinterpret", None, None),
    "redistribute": ("redistribute", None, None),
    "shard": ("convert", None, None),
    "unshard": ("all_gather", None, None),
    "invariant_to_replicate": ("convert", I, R),
}
_UNTYPED: Final = {
    Family.RAW: {
        "all_reduce": "all_reduce: x op group async_op",
        "all_reduce_coalesced": "all_reduce: x op group async_op",
        "reduce": "reduce: x dst op group async_op",
        "broadcast": "broadcast: x src group async_op",
        "broadcast_object_list": "broadcast_object: out src group",
        "all_gather": "all_gather: out x group async_op",
        "all_gather_single": "all_gather: out x group async_op",
        "all_gather_coalesced": "all_gather: out x group async_op",
        "all_gather_object": "all_gather_object: out x group",
        "gather": "gather: x out dst group async_op",
        "gather_object": "gather_object: x out dst group",
        "scatter": "scatter: out x src group async_op",
        "scatter_object_list": "scatter_object: out x src group",
        "reduce_scatter": "reduce_scatter: out x op group async_op",
        "reduce_scatter_single": "reduce_scatter: out x op group async_op",
        "all_to_all": "all_to_all: out x group async_op",
        "all_to_all_single": "all_to_all: out x received sent group async_op",
        "barrier": "barrier: group async_op",
        "monitored_barrier": "barrier: group",
        "new_group": "new_group:",
        "send": "send: x dst group",
        "recv": "recv: out src group",
        "isend": "isend: x dst group",
        "irecv": "irecv: out src group",
        "batch_isend_irecv": "irecv: out",
    },
    Family.FUNCTIONAL: {
        "all_reduce": "all_reduce: x op group",
        "all_reduce_coalesced": "all_reduce: x op group",
        "broadcast": "broadcast: x src group",
        "all_gather_tensor": "all_gather: x dim group",
        "all_gather_single": "all_gather: x dim group",
        "all_gather_single_coalesced": "all_gather: x group",
        "reduce_scatter_single": "reduce_scatter: x op dim group",
        "reduce_scatter_single_coalesced": "reduce_scatter: x op dim group",
        "all_to_all_single": "all_to_all: x received sent group",
        "permute_tensor": "all_to_all: x pairs group",
    },
    Family.DIFFERENTIABLE: {
        "all_reduce": "all_reduce: x op group",
        "reduce": "reduce: x dst op group",
        "broadcast": "broadcast: x src group",
        "all_gather": "all_gather: x group",
        "all_gather_single": "all_gather: out x group",
        "gather": "gather: x dst group",
        "scatter": "scatter: x src group",
        "reduce_scatter": "reduce_scatter: out x op group",
        "all_to_all": "all_to_all: out x group",
        "all_to_all_single": "all_to_all: out x received sent group",
    },
}
_SPELLINGS: Final = {
    "x": ("tensor", "tensors", "self", "input", "inputs", "input_tensor", "input_list"),
    "out": ("output", "output_tensor", "tensor_list", "output_tensor_list", "gather_list"),
    "op": ("reduceOp",),
    "group": ("axis",),
}


def _rows() -> Iterator[tuple[str, Collective]]:
    for name, (op, src, dst) in _TYPED.items():
        for family in (Family.TYPED, Family.RULE):
            yield f"{family.value}.{name}", Collective(family, op, ("x", "group"), src, dst)
    for family, rows in _UNTYPED.items():
        for name, row in rows.items():
            op, _, parameters = row.partition(":")
            yield f"{family.value}.{name}", Collective(family, op, tuple(parameters.split()))


_COLLECTIVES: Final = dict(_rows())


def collective_named(name: str) -> Collective | None:
    if not name.startswith(("spmd_types.", "torch.distributed.")):
        return None
    return _COLLECTIVES.get(current_name(name).removesuffix("_autograd"))


def argument(
    call: ast.Call, name: str, parameters: Sequence[str] = (), *, exact: bool = False
) -> ast.expr | None:
    """What `call` passes for `name`. The call itself stands for what `*` or `**` may hide.

    Unless `exact`, the keywords that PyTorch has for the same thing are accepted too.
    """
    if name in parameters:
        at = parameters.index(name)
        if any(isinstance(each, ast.Starred) for each in call.args[: at + 1]):
            return call
        if at < len(call.args):
            return call.args[at]
    for keyword in call.keywords:
        if keyword.arg == name or (not exact and keyword.arg in _SPELLINGS.get(name, ())):
            return keyword.value
    return call if any(keyword.arg is None for keyword in call.keywords) else None


class Use(NamedTuple):
    """A call of a collective."""

    collective: Collective
    call: ast.Call
    scope: Scope

    @property
    def name(self) -> str:
        return last_name(self.call)

    def argument(self, name: str) -> ast.expr | None:
        return argument(self.call, name, self.collective.parameters)

    def flag(self, name: str) -> bool | None:
        """A switch that is off by default. None if the text does not say."""
        given = self.argument(name)
        return (
            False if given is None else bool(given.value) if type(given) is ast.Constant else None
        )

    @property
    def reduction(self) -> str | None:
        """`sum`, `max` and so on, or None if it is no reduction or the text does not say."""
        if self.collective.op not in SUMS:
            return None
        given = self.argument("op")
        if given is None:
            return "sum"
        if isinstance(given, ast.Constant):
            return str(given.value).lower()
        return last_name(given).lower() if ".ReduceOp." in self.scope.qualify(given) else None
