"""Applying the rules to one call. The outcome depends only on the call's key in the memo."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.axis_types import I, P, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, DTensorPropagationError
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.axis import LinearGroups
from ..._core.rules.local import Operand, infer_local
from ..._core.rules.sharding import DimMap, Sharding, Whole, propagate, require_specs
from ..._core.tensor_type import EMPTY, UNKNOWN, Content, TensorType
from ..._ops import BoundCall, Invocation, Result, dtensor_query
from ..._runtime.scalar import Scalar
from ..._runtime.scope import Phase, Scope
from ..._torch.functorch import requires_grad
from ..operands import ZERO, is_verified, on_mesh, read

_FACTORIES = (Result.ZERO, Result.LITERAL, Result.CONSTANT, Result.RANDOM, Result.EMPTY)


class Plan(NamedTuple):
    """What to do for a call."""

    results: tuple[TensorType, ...] = ()
    """The type of each output; the last one serves for the rest."""
    conflict: Conflict | None = None
    """Why the call is refused. Its culprits are among the call's operands."""
    gap: str | None = None
    """Why it cannot be verified, if the cause is here and not upstream."""
    verified: bool = True
    coarse: bool = False
    """Whether it holds whatever `requires_grad` is, and in local mode for any shapes and values."""
    summed: bool = False
    """Whether the call turns a sharding into a pending sum."""

    def result(self, at: int) -> TensorType:
        return self.results[min(at, len(self.results) - 1)]


class Question(NamedTuple):
    invocation: Invocation
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    type_of: Callable[[Any], TensorType | None]
    outputs: Sequence[Tensor]
    replaced: Tensor | None = None
    """A receiver that is overwritten without being read."""
    before_running: bool = False


def plan_call(scope: Scope, question: Question) -> Plan:
    call = BoundCall(question.invocation.op, question.args, question.kwargs)
    call.outputs = question.outputs
    try:
        return _plan(scope, question, call)
    except Conflict as conflict:
        # A traceback would keep the call's tensors alive in the memo.
        conflict.__context__ = None
        return Plan((UNKNOWN,), conflict.with_traceback(None), verified=False)


def _plan(scope: Scope, question: Question, call: BoundCall) -> Plan:
    kind = call.result
    if kind is Result.METADATA:
        return Plan()
    operands = _operands(scope, question, call)
    typed = [operand.type for operand in operands if operand.type is not None]
    if kind is Result.READ:
        if not scope.local and not scope.follows:
            _require_whole(scope, operands)
        return Plan()
    if kind in _FACTORIES:
        return Plan((_made(scope, question, call, kind, operands if typed else ()),))
    if not typed:
        return Plan((EMPTY,))

    linear = call.linear_groups() if _keeps_sums(question, call, operands) else ()
    operands = _averaged(call, operands)
    try:
        plan = _computed(scope, question, call, operands, linear)
    except Conflict:
        if not any(typ.is_zero and typ.sharded for typ in typed):
            raise
        bare = [o._replace(type=ZERO) if o.type and o.type.is_zero else o for o in operands]
        plan = _computed(scope, question, call, bare, linear)
    kinds = [{typ.axes.get(axis) for typ in typed} for axis in plan.results[0].axes]
    coarse = not (
        callable(call.op.result)
        or callable(call.op.writes)
        or callable(call.op.unread)
        or any(P in found or (I in found and len(found) > 1) for found in kinds)
    )
    verified = all(is_verified(scope, typ) for typ in plan.results)
    gap = plan.gap or (None if verified else _gap(scope, question, call))
    return plan._replace(gap=gap, verified=verified, coarse=coarse)


def _computed(
    scope: Scope,
    question: Question,
    call: BoundCall,
    operands: Sequence[Operand],
    linear: LinearGroups,
) -> Plan:
    typ = infer(scope, operands, linear)
    if scope.local:
        return Plan((typ,))
    return _sharded(scope, question, call, [operand.type for operand in operands], typ)


def infer(scope: Scope, operands: Sequence[Operand], linear: LinearGroups) -> TensorType:
    """The local rules, as `scope` applies them. Raises a `Conflict`."""
    typ = infer_local(
        operands,
        linear,
        scope.mesh_axes,
        strict=scope.strict and not scope.follows,
        shares_vary=scope.phase is Phase.BACKWARD,
    )
    if scope.phase is Phase.REPLAYED:
        # Whether R and I make R or I depends on gradients, which only the replay will show.
        kinds = {axis: {o.type.axes.get(axis) for o in operands if o.type} for axis in typ.axes}
        if undecided := [axis for axis in typ.axes if kinds[axis] == {R, I}]:
            return typ.without_axes(undecided)
    return typ


def infer_sharded(
    scope: Scope, typ: TensorType, operands: Sequence[Operand], dims: DimMap
) -> TensorType:
    """The global rules, for one result that is `typ` by the local ones. Raises a `Conflict`."""
    types = [operand.type for operand in operands]
    axes = _sharding_axes(scope, typ, types)
    if axes is None:
        return typ.replace(open=True)
    return _with_sharding(typ, propagate(dims, types, axes)[0])


def operands_of(scope: Scope, tensors: Sequence[Tensor], differentiable: bool) -> list[Operand]:
    """For `infer`, where there is no op. Raises a `Conflict`."""
    return [_operand(scope, at, x, read(x), differentiable) for at, x in enumerate(tensors)]


def _operand(
    scope: Scope, at: int, value: Any, typ: TensorType | None, differentiable: bool
) -> Operand:
    try:
        return Operand(on_mesh(scope, typ), differentiable and requires_grad(value))
    except Conflict as conflict:
        conflict.culprits = (at,)
        raise


def _operands(scope: Scope, question: Question, call: BoundCall) -> list[Operand]:
    if question.before_running:
        differentiable = torch.is_grad_enabled() and any(map(_is_inexact, question.outputs))
    else:
        differentiable = torch.is_grad_enabled() and any(map(requires_grad, question.outputs))
    operands = []
    for at, (_, value) in enumerate(call.operands):
        if at == 0 and value is question.replaced:
            operands.append(Operand(None, zero_number=True))
        elif isinstance(value, (Tensor, Scalar)):
            operands.append(_operand(scope, at, value, question.type_of(value), differentiable))
        else:
            is_zero = isinstance(value, (int, float, complex)) and value == 0
            operands.append(Operand(None, zero_number=is_zero))
    return operands


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _keeps_sums(question: Question, call: BoundCall, operands: Sequence[Operand]) -> bool:
    """False if a pending sum would be rounded to an integer or to a truth value."""
    for operand, (_, value) in zip(operands, call.operands, strict=True):
        if isinstance(value, Tensor) and operand.type and P in operand.type.axes.values():
            for output in question.outputs[:1]:
                if output.dtype is torch.bool or (_is_inexact(value) and not _is_inexact(output)):
                    return False
    return True


def _averaged(call: BoundCall, operands: list[Operand]) -> list[Operand]:
    """A mixed gradient over the number of ranks is a plain pending sum: that is how AVG works."""
    typ = operands[0].type
    if typ is None or not typ.mixed or len(operands) > 2 or call.op.divisor is None:
        return operands
    number = call["other"]
    if not isinstance(number, (int, float)) or not number:
        return operands
    divisor = call.op.divisor(number)
    for axes in (typ.mixed, *({axis} for axis in typ.mixed)):
        if math.isclose(divisor, math.prod(axis.size() for axis in axes)):
            return [Operand(typ.replace(mixed=typ.mixed - axes)), *operands[1:]]
    return operands


def _gap(scope: Scope, question: Question, call: BoundCall) -> str | None:
    if scope.phase is Phase.FORWARD:
        return None
    types = [question.type_of(v) for _, v in call.operands if isinstance(v, Tensor)]
    if any(typ is None for typ in types):
        return "an operand has no type"
    opaque = any(typ and typ.content is Content.OPAQUE for typ in types)
    return "an operand was filled out of sight" if opaque and not call.op.view else None


def _require_whole(scope: Scope, operands: Sequence[Operand]) -> None:
    for at, (typ, _, _) in enumerate(operands):
        for axis in filter(scope.is_global, typ.axes if typ and not typ.is_zero else ()):
            assert typ is not None
            if typ.known(axis) is P or (typ.known(axis) and axis in typ.sharded):
                raise Conflict(
                    Code.PARTIAL_NONLINEAR if typ.axes[axis] is P else Code.NEEDS_WHOLE_DIM,
                    f"`{{op}}` reads {{0}}, which is {typ.label(axis)} on `{{axis}}`",
                    axis,
                    [at],
                    why="this rank holds only its own part of the value",
                    help="reduce or gather it first, or read the part under spmd.local()",
                )


def _made(
    scope: Scope, question: Question, call: BoundCall, kind: Result, operands: Sequence[Operand]
) -> TensorType:
    """The type of a tensor whose values come from numbers, from chance or from nowhere."""
    models = call.tensors(call.op.like.split())
    like = EMPTY
    if models and (not call.op.own_shape or kind is Result.EMPTY):
        like = question.type_of(models[0]) or EMPTY
        try:
            like = on_mesh(scope, like)
        except Conflict:
            return like.replace(content=Content.ZERO) if kind is Result.ZERO else UNKNOWN
        is_reshaped = call.op.own_shape and not _has_same_pieces(like, models[0], question.outputs)
        if is_reshaped or (scope.local and not question.before_running):
            like = like.replace(spec=None)
    if kind is Result.EMPTY:
        return TensorType.of(like.axes, like.spec, content=Content.OPAQUE, open=like.open)
    if kind is Result.ZERO and not operands:
        axes = dict(like.axes) or dict.fromkeys(scope.mesh_axes, R)
        return TensorType.of(axes, like.spec, content=Content.ZERO)
    like = like.firm()
    if operands:
        typ = infer(scope, operands, ()).firm()
        varying = {axis: V for axis, found in like.axes.items() if found is V}
        return typ.with_axes(varying).replace(spec=like.spec)
    axes = {axis: R if found is P else found for axis, found in like.axes.items()}
    if kind is Result.RANDOM:
        return like.replace(axes=axes)
    axes = dict.fromkeys(scope.mesh_axes, R) | axes
    guessed = list(like.loose)
    if not scope.strict and getattr(scope.session, "ambient", False):
        # A script that did not ask to be checked also makes its data and its shards this way.
        guessed += [axis for axis in axes if axis not in like.axes]
    if call.op.varies_with_like:
        receiver = on_mesh(scope.replace(phase=Phase.BACKWARD), question.type_of(models[0]))
        guessed += [axis for axis, found in receiver.axes.items() if found in (V, I)]
        axes = dict.fromkeys(receiver.axes, R) | axes
    literal = axes if kind is Result.LITERAL else ()
    return TensorType.of(axes, like.spec, literal=literal, loose=guessed)


def _has_same_pieces(typ: TensorType, model: Tensor, outputs: Sequence[Tensor]) -> bool:
    """Whether the outputs are as long as `model` in each of its sharded dims."""
    return all(
        new.ndim == model.ndim and new.shape[dim] == model.shape[dim]
        for new in outputs
        for dim in typ.sharded.values()
    )


def _sharded(
    scope: Scope,
    question: Question,
    call: BoundCall,
    types: list[TensorType | None],
    typ: TensorType,
) -> Plan:
    """The global rules, for a call whose result is `typ` by the local ones."""
    # A number has no dims to shard.
    types = [
        None if isinstance(value, Scalar) else found
        for found, (_, value) in zip(types, call.operands, strict=True)
    ]
    axes = _sharding_axes(scope, typ, types)
    if axes is None:
        return Plan((typ.replace(open=True),))
    if typ.literal and _depends_on_position(call):
        typ = typ.replace(literal=())
    if not axes or not (question.outputs or (call.op.writes and call.op.dims)):
        return Plan((typ,))
    shardings = _shardings(question, call, types, axes)
    if shardings is not None:
        results = tuple(_with_sharding(typ, found) for found in shardings)
        return Plan(results or (typ,), summed=any(found.partial for found in shardings))
    if scope.strict and not scope.follows:
        raise Conflict(
            Code.NO_SHARDING_RULE,
            "no rule says what `{op}` does to {0}, which is sharded on `{axis}`",
            axes[0],
            [next(at for at, t in enumerate(types) if t and axes[0] in t.sharded)],
            help="run it in a local_map that declares its result, or give it a rule with "
            "register_op_rule",
            error_class=DTensorPropagationError,
        )
    gap = f"`{question.invocation.name}` has no rule for sharded operands"
    return Plan((typ.without_axes(axes),), gap=gap)


def _depends_on_position(call: BoundCall) -> bool:
    """As `tril` and `cumsum` do. Their result is no piece of what they would give at full size."""
    if call.op.view or call.op.pointwise or len(call.operands) != 1 or not call.outputs:
        return False
    dims = call.op.dims(call) if call.op.dims else None
    labels = [Whole()] if dims is None else dims.inputs[0] or ()
    return call.outputs[0].numel() > 1 and any(isinstance(label, Whole) for label in labels)


def _sharding_axes(
    scope: Scope, typ: TensorType, types: Sequence[TensorType | None]
) -> list[MeshAxis] | None:
    """The axes of the result `typ` that shard some operand. None if that cannot be known."""
    axes = [axis for axis, kind in typ.axes.items() if kind is V and scope.is_global(axis)]
    try:
        require_specs(types, axes)
    except Conflict as conflict:
        # Where nobody is expected to declare specs, a V that has none stays without.
        if scope.follows or (types[conflict.culprits[0]] or UNKNOWN).open:
            return None
        raise
    return [axis for axis in axes if any(t and axis in t.sharded for t in types)]


def _with_sharding(typ: TensorType, sharding: Sharding) -> TensorType:
    return typ.with_axes(dict.fromkeys(sharding.partial, P)).replace(spec=sharding.spec)


def _shardings(
    question: Question, call: BoundCall, types: list[TensorType | None], axes: list[MeshAxis]
) -> list[Sharding] | None:
    dims = call.op.dims(call) if call.op.dims else None
    if dims is not None:
        return propagate(dims, types, axes)
    return dtensor_query.query(question.func, question.args, question.kwargs, call, types, axes)
