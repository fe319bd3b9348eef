"""Operations on types alone, for a Function's `spmd_typecheck`. They move no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, cast

import torch

from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, Shard, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, SpmdTypeError, refusal
from ..._core.rules.assertions import refine
from ..._core.rules.declared import Setting, infer_equation, infer_move
from ..._core.rules.equations import Equation, LinearIn, linear_groups, parse_equation
from ..._core.rules.moves import Move
from ..._core.rules.transitions import find_transition, is_identity
from ..._core.tensor_type import EMPTY, UNKNOWN, Content, TensorType
from ..._torch.arguments import tensors_in
from ..._torch.functorch import requires_grad
from ..._torch.private import DisableTorchFunction
from .. import memory
from ..annotations.tensors import NdimWithSpmdType, blame, ndim_of, relabel, require_tensor
from ..mesh.axes import DeviceMeshAxis, normalize_axis
from ..naming import input_at, quoted_name, tabulate
from ..scope import Phase, current_scope
from ..specs import require_type, resolve_dim
from ..tags import TYPE, Origin, OriginKind, own_type
from ..tracebacks import api_boundary
from .hook_run import cover, running

Typed: TypeAlias = torch.Tensor | NdimWithSpmdType


class _Gradless(NdimWithSpmdType):
    """Derived only from arguments of the running Function to which no gradient flows."""


@api_boundary
def einsum(
    equation: str, *operands: Typed, linear_in: LinearIn = (), out: torch.Tensor | None = None
) -> Typed:
    """The type of a local computation whose dims follow `equation`, such as `...k,nk->...n`.

    A letter that the output lacks is summed over, and `_` is a dim that must not be sharded. An
    operand may be P only if `linear_in` lists its position: alone, or in a tuple for a sum.
    """
    parsed = parse_equation(equation)
    if len(parsed.outputs) > 1:
        raise TypeError(f"equation {equation!r} has several outputs; call einsum once for each")
    if len(operands) != len(parsed.inputs):
        raise TypeError(
            f"equation {equation!r} takes {len(parsed.inputs)} operands, got {len(operands)}"
        )
    typed = type_equation("rules.einsum", parsed, linear_groups(linear_in, len(operands)), operands)
    if out is None:
        return typed
    output(out, typed)
    return out


def type_equation(
    op: str,
    equation: Equation,
    linear: tuple[frozenset[int], ...],
    operands: Sequence[Typed],
    output: int = 0,
    names: Sequence[str] = (),
    addends: frozenset[int] = frozenset(),
) -> NdimWithSpmdType:
    for at, operand in enumerate(operands):
        if not isinstance(operand, Typed):
            require_tensor(operand, op, f"operands[{at}]")
        cover(operand)
    # Only a real call says where gradients flow. Elsewhere, an operand stands for any tensor.
    in_call = running.hook is not None
    with DisableTorchFunction():
        described = tuple((_read(x), x.ndim, not (in_call and _is_gradless(x))) for x in operands)
    try:
        typ, ndim = infer_equation(equation, output, linear, described, _setting(), addends)
        return _stand_in(typ, ndim, gradless=not any(operand[2] for operand in described))
    except Conflict as conflict:
        names = [
            quoted_name(x, f"`{names[at]}`" if names else input_at(at))
            for at, x in enumerate(operands)
        ]
        raise conflict.error(op, names, tabulate(list(zip(names, operands, strict=True)))) from None


@api_boundary
def all_reduce(
    x: Typed,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = P,
    dst: PerMeshAxisSpmdType,
    out: torch.Tensor | None = None,
) -> Typed:
    """The type of a sum over `axis`: P or V to R or I."""
    return _collective("all_reduce", x, axis, src, dst, out)


@api_boundary
def all_gather(
    x: Typed,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = V,
    dst: PerMeshAxisSpmdType,
    out: torch.Tensor | None = None,
) -> Typed:
    """The type of a gather: `S(d)`, or V with a new dim 0, to R or I."""
    return _collective("all_gather", x, axis, src, dst, out)


@api_boundary
def reduce_scatter(
    x: Typed,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = P,
    dst: PerMeshAxisSpmdType = V,
    out: torch.Tensor | None = None,
) -> Typed:
    """The type of a scattered sum: P or V to `S(d)`, or to V without dim 0."""
    return _collective("reduce_scatter", x, axis, src, dst, out)


@api_boundary
def all_to_all(
    x: Typed,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType = V,
    dst: PerMeshAxisSpmdType = V,
    out: torch.Tensor | None = None,
) -> Typed:
    """The type of an exchange: V or `S(i)` to V or `S(j)`."""
    return _collective("all_to_all", x, axis, src, dst, out)


@api_boundary
def convert(
    x: Typed,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    out: torch.Tensor | None = None,
) -> Typed:
    """The type of `spmd_types.convert`, which keeps the meaning of the value."""
    return _collective("convert", x, axis, src, dst, out)


@api_boundary
def reinterpret(
    x: Typed,
    axis: DeviceMeshAxis,
    *,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    out: torch.Tensor | None = None,
) -> Typed:
    """The type of `spmd_types.reinterpret`, which keeps the local data."""
    return _collective("reinterpret", x, axis, src, dst, out)


def _collective(
    op: str,
    x: Typed,
    axis: DeviceMeshAxis,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    out: torch.Tensor | None,
) -> Typed:
    name = f"rules.{op}"
    require_tensor(x, name, "x")
    ndim = ndim_of(x)
    src, dst = (
        resolve_shard(src, ndim, f"{name}: `src`"),
        resolve_shard(dst, ndim, f"{name}: `dst`"),
    )
    if not is_identity(op, src, dst):
        try:
            find_transition(op, src, dst)
        except ValueError as error:
            raise refusal(Code.BAD_TRANSITION, f"rules.{error}") from None
    unbinds = dst is V and (op == "reduce_scatter" or (op == "convert" and src in (R, I)))
    stacks = src is V and (op == "all_gather" or (op == "convert" and dst is P))
    if unbinds and not ndim:
        raise refusal(Code.BAD_DECLARATION, f"{name} to V unbinds dim 0, but `x` has no dims")
    move = Move(op, normalize_axis(axis), src, dst, 0 if unbinds else None, 0 if stacks else None)
    typed = type_move(name, x, move)
    if out is None:
        return typed
    _give(out, typed, overwrite=out is x)
    return out


def resolve_shard(typ: PerMeshAxisSpmdType, ndim: int, what: str) -> PerMeshAxisSpmdType:
    require_type(typ, what)
    if isinstance(typ, Shard) and not 0 <= typ.dim < ndim:
        return Shard(resolve_dim(typ.dim, ndim, f"{what}, {typ!r},"))
    return typ


def type_move(op: str, x: Typed, move: Move, *, shares_vary: bool = False) -> NdimWithSpmdType:
    cover(x)
    with DisableTorchFunction():
        before, ndim, gradless = _read(x), x.ndim, _is_gradless(x)
    try:
        source, typ = infer_move(before, move, ndim, gradless, shares_vary, _setting())
    except Conflict as conflict:
        raise blame(conflict, op, x) from None
    if source is not before:
        relabel(x, memory.type_of(x), source, "declared", OriginKind.STATED)
    ndim += (move.inserted_dim is not None) - (move.removed_dim is not None)
    return _stand_in(typ, ndim, gradless=gradless and running.hook is not None)


@api_boundary
def output(out: object, typed: object) -> None:
    """Give `out` the types and the spec of `typed`. Tuples and lists are matched item by item."""
    if isinstance(out, (tuple, list)) and (typed is not None or any(True for _ in tensors_in(out))):
        count = len(typed) if isinstance(typed, (tuple, list)) else 1
        if count != len(out) or not isinstance(typed, (tuple, list)):
            raise refusal(
                Code.BAD_DECLARATION,
                f"{_declarer()} gives {count} type(s) for a sequence of {len(out)} output(s)",
                help="give a tuple with a type for each tensor, and None for anything else",
            )
        for pair in zip(out, typed, strict=True):
            output(*pair)
    elif out is not None and (typed is not None or isinstance(out, Typed)):
        _give(cast(Typed, out), cast(Typed, typed))  # It refuses anything else.


def ignore(*tensors: object) -> None:
    """Say that these arguments have no bearing on the types of the outputs."""
    for tensor in tensors_in(tensors):
        cover(tensor)


def _give(out: Typed, typed: Typed, *, overwrite: bool = False) -> None:
    require_tensor(out, "rules.output", "out")
    require_tensor(typed, "rules.output", "typed")
    cover(out)
    cover(typed)
    hook, typ, own = running.hook, _read(typed), own_type(out)
    if isinstance(typed, torch.Tensor) and typed is not out and typ.content is not Content.OPAQUE:
        # Only its type is passed on, not its values: the output is no zero and no literal.
        typ = typ.firm().replace(open=True) if typ.is_zero else typ.firm()
    origin = (
        Origin("declared", kind=OriginKind.STATED)
        if hook is None
        else Origin(f"returned by `{hook.name}`")
    )
    with DisableTorchFunction():
        if out.ndim != typed.ndim:
            raise refusal(
                Code.BAD_DECLARATION,
                f"{_declarer()} gives a type with {typed.ndim} dims to an output with {out.ndim}",
            )
        if own is None:
            memory.stamp(out, typ, origin)
        elif isinstance(out, torch.Tensor) and (overwrite or (hook and id(out) in hook.inputs)):
            memory.record_write(out, typ, origin)
        else:
            memory.stamp(out, _reconcile(out, own, typ), origin)


def _reconcile(out: Typed, own: TensorType, typ: TensorType) -> TensorType:
    if own.content is not Content.DATA:
        return typ
    if typ.content is Content.OPAQUE:
        return own
    for axis in {*own.axes, *typ.axes}:
        unknown = own.is_unknown_on(axis) or typ.is_unknown_on(axis)
        if own.axes.get(axis) is not typ.axes.get(axis) and not unknown:
            raise _already_typed(out, typ)
    try:
        return refine(own, typ)
    except Conflict:
        raise _already_typed(out, typ) from None


def _already_typed(out: Typed, typ: TensorType) -> SpmdTypeError:
    name = quoted_name(out, "the output")
    return refusal(
        Code.ASSERTION_FAILED,
        f"{_declarer()} gives {name} the type {typ!r}, but it has another already",
        notes=tabulate([(name, out)]),
    )


def _declarer() -> str:
    hook = running.hook
    return "`rules.output`" if hook is None else f"the declaration of `{hook.name}`"


def _caller_phase() -> Phase:
    return current_scope().phase if running.hook is None else running.hook.caller


def _read(x: Typed) -> TensorType:
    typ = memory.type_of(x)
    if typ is None:
        return UNKNOWN if _caller_phase() in (Phase.FORWARD, Phase.BACKWARD) else EMPTY
    if typ.is_zero and isinstance(x, torch.Tensor) and memory.written_unseen(x):
        return typ.replace(content=Content.OPAQUE)
    return typ


def _is_gradless(x: Typed) -> bool:
    if isinstance(x, torch.Tensor):
        return not (requires_grad(x) and torch.is_grad_enabled())
    return isinstance(x, _Gradless)


def _stand_in(typ: TensorType, ndim: int, *, gradless: bool) -> NdimWithSpmdType:
    result = _Gradless(ndim) if gradless else NdimWithSpmdType(ndim)
    setattr(result, TYPE, typ)
    return result


def _setting() -> Setting:
    scope = current_scope()
    mesh, checking = scope.mesh, scope.session is not None
    return Setting(
        None if mesh is None else mesh.axes,
        mesh.local_axes if mesh is not None and checking else (),
        checking and scope.local,
        checking and scope.strict,
        _caller_phase() is Phase.BACKWARD,
    )
