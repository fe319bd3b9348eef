"""The calls that communicate or convert, and how their arguments are laid out."""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, V
from ..._core.distributed_calls import POINT_TO_POINT, REDUCING, Api, spellings_in
from ..source.scopes import LexicalScope, last_name


class Family(enum.Enum):
    TYPED = "spmd_types"
    RULE = "spmd_types.rules"
    RAW = "torch.distributed"
    FUNCTIONAL = "torch.distributed._functional_collectives"
    DIFFERENTIABLE = "torch.distributed.nn"


class KnownCollective(NamedTuple):
    family: Family
    op: str
    """What it does, in the words of the table of transitions where that has them."""
    parameters: tuple[str, ...]
    """Those that can be given by position. `x` is the input, and `out` a buffer to fill."""
    src: PerMeshAxisSpmdType | None = None
    dst: PerMeshAxisSpmdType | None = None
    in_place: bool = False
    asynchronous: bool = False
    """Whether it returns a handle without being asked to."""

    @property
    def communicates(self) -> bool:
        """Whether all ranks of the group must make the call."""
        return self.family is not Family.RULE and self.op not in _ALONE


_ALONE: Final = ("convert", "reinterpret", "redistribute", *POINT_TO_POINT)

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
_FAMILIES: Final = {
    Api.PYTHON: Family.RAW,
    Api.FUNCTIONAL: Family.FUNCTIONAL,
    Api.DIFFERENTIABLE: Family.DIFFERENTIABLE,
}
_PARAMETERS: Final = {"input": "x", "inout": "x", "output": "out"}
_SPELLINGS: Final = {
    "x": ("tensor", "tensors", "self", "input", "inputs", "input_tensor", "input_list"),
    "out": (
        "output",
        "output_tensor",
        "tensor_list",
        "output_tensor_list",
        "gather_list",
        "gather_tensor",
    ),
    "op": ("reduceOp",),
    "group": ("axis",),
}


def _rows() -> Iterator[tuple[str, KnownCollective]]:
    for name, (op, src, dst) in _TYPED.items():
        for family in (Family.TYPED, Family.RULE):
            yield f"{family.value}.{name}", KnownCollective(family, op, ("x", "group"), src, dst)
    for each in spellings_in(*_FAMILIES):
        row, parameters = each.row, tuple(_PARAMETERS.get(role, role) for role in each.roles)
        is_of_objects = row.objects and row.kind not in POINT_TO_POINT
        op = f"{row.kind}_object" if is_of_objects else row.kind.value
        found = KnownCollective(_FAMILIES[each.api], op, parameters, in_place="inout" in each.roles)
        yield each.api.value + each.name, found._replace(asynchronous=row.asynchronous)
    # It moves nothing, but every rank must call it.
    yield "torch.distributed.new_group", KnownCollective(Family.RAW, "new_group", ())


_COLLECTIVES: Final = dict(_rows())


def collective_named(name: str) -> KnownCollective | None:
    return _COLLECTIVES.get(name)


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


class CollectiveUse(NamedTuple):
    """A call of a collective."""

    collective: KnownCollective
    call: ast.Call
    scope: LexicalScope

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
        if self.collective.op not in REDUCING:
            return None
        given = self.argument("op")
        if given is None:
            return "sum"
        if isinstance(given, ast.Constant):
            return str(given.value).lower()
        return last_name(given).lower() if ".ReduceOp." in self.scope.qualify(given) else None
