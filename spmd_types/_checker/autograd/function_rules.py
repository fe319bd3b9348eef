"""Typing the outputs of an autograd Function, by whichever declaration it has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._core.axis_types import P, V
from ..._core.diagnostics.codes import Code, Layer
from ..._core.diagnostics.errors import Conflict, SpmdTypeError, refusal, verbatim
from ..._core.rules.local import Operand
from ..._core.rules.sharding import require_specs
from ..._core.tensor_type import UNKNOWN, Content, TensorType
from ..._runtime import memory
from ..._runtime.collectives.autograd import Step
from ..._runtime.control import is_checking
from ..._runtime.functions.registry import decompositions, local_functions, registered_functions
from ..._runtime.functions.typecheck_method import apply_hook
from ..._runtime.scope import Phase, Scope, current_scope, enter, fail
from ..._runtime.tags import Origin, is_dtensor, own_type
from ..._runtime.trace_log import Tracing, log_types
from ..._runtime.tracebacks import api_boundary
from ..._torch.arguments import tensors_in
from ..._torch.functorch import requires_grad
from ..._torch.private import DisableTorchFunction
from ..errors import refuse
from ..mode import mode_is_live, unchecked
from ..operands import is_verified, on_mesh, read, undispatched
from ..ops.plan import Plan, infer
from ..session import session_of
from ..verdict import doubts
from ..verdict.gaps import Gap, mark
from .function_call import FunctionCall

Rule: TypeAlias = Callable[[FunctionCall], Any]
"""Runs the call, types its outputs, signs it to have backward checked, and returns the result."""

_shipped_rules: Final[dict[str, Rule]] = {}


def rule_for(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for other libraries' Functions, by module and name. A user's own wins."""

    def register(rule: Rule) -> Rule:
        _shipped_rules.update(dict.fromkeys(names, rule))
        return rule

    return register


def is_checked(scope: Scope, cls: Any) -> bool:
    return is_checking(scope) and not issubclass(cls, Step) and mode_is_live()


def apply_function(cls: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Stands for `Function.apply`."""
    scope = current_scope()
    if scope.session is None or not (listeners := session_of(scope).listeners("around_function")):
        return _apply(scope, cls, run, args, kwargs)
    apply: Callable[[], Any] = functools.partial(_apply, scope, cls, run, args, kwargs)
    for observer in listeners:
        apply = functools.partial(observer.around_function, cls, (*args, *kwargs.values()), apply)
    return apply()


def _apply(
    scope: Scope, cls: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Any
) -> Any:
    if not is_checked(scope, cls):
        return run(*args, **kwargs)
    if scope.phase is not Phase.DECLARATION:
        return apply_checked(FunctionCall(cls, scope, run, args, kwargs))
    outer = scope.call
    if not isinstance(outer, FunctionCall) or outer.cls is not cls:
        return run(*args, **kwargs)
    outer.inner = FunctionCall(cls, outer.scope, outer.run, args, kwargs)
    outer.inner.ctx, outer.inner.is_inside = outer.ctx, outer.is_inside
    outer.inner.run_forward()
    outer.inner.forget_body()
    return outer.inner.result


@api_boundary
def apply_checked(call: FunctionCall) -> Any:
    scope, rule = call.scope, _rule(call)
    if rule is None:
        return call.run(*call.args, **call.kwargs)
    result = rule(call)
    session, outputs = session_of(scope), tensors_in(result)
    if outputs and rule is not FunctionCall.run_unchecked:
        typ = own_type(outputs[0]) or UNKNOWN
        plan = Plan((typ,), verified=is_verified(scope, typ))
        if rule in (by_hook, _by_typecheck_forward):  # It may communicate.
            session.note_collective(scope, call.cls.__name__, plan, outputs)
        else:
            session.count(scope, plan)
        if Tracing.enabled:
            log_types(call.cls.__name__, call.input_types, typ)
        session.notify(scope, "on_function", call.cls, call.args, result)
    return result


def _rule(call: FunctionCall) -> Rule | None:
    cls = call.cls
    shipped = _shipped_rules.get(f"{cls.__module__}.{cls.__qualname__}")
    direct = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)]
    if not direct:
        return None
    if any(map(is_dtensor, direct)):
        return shipped or FunctionCall.run_unchecked
    if cls in decompositions:
        return _by_decomposition
    if hasattr(cls, "spmd_typecheck"):
        return by_hook
    if cls in registered_functions:
        return _by_typecheck_forward
    if cls in local_functions:
        return as_local
    if shipped or call.scope.follows:
        return shipped or by_following
    rule: Rule = _undeclared
    for observer in session_of(call.scope).listeners("rule_for_undeclared"):
        rule = observer.rule_for_undeclared(rule)
    return rule


def give_up(call: FunctionCall) -> None:
    for output in tensors_in(call.result):
        if not call.has_input(output):
            memory.stamp(output, UNKNOWN)
    call.sign(verified=False)


def by_hook(call: FunctionCall, declarer: Any = None) -> Any:
    """`declarer` has the `spmd_typecheck` and the `forward`, if the Function itself does not."""
    if call.kwargs:
        raise TypeError(f"{call.cls.__name__}.apply takes no keywords: it has a `spmd_typecheck`")
    call.run_forward()
    call.forget_body()
    try:
        with enter(call.scope.replace(phase=Phase.DECLARATION, call=None)):
            _require_specs(call)
            apply_hook(declarer or call.cls, call.args, call.result, call.scope.phase)
    except SpmdTypeError as error:
        fail(call.scope, error)
        give_up(call)
    else:
        call.sign()
    return call.result


def _require_specs(call: FunctionCall) -> None:
    scope = call.scope
    if scope.local or scope.follows:
        return
    types = [None if typ is None or typ.open else typ for typ in call.input_types]
    try:
        require_specs(types, {a for typ in types if typ for a in typ.axes if scope.is_global(a)})
    except Conflict as conflict:
        refuse(current_scope(), conflict, call.cls.__name__, call.inputs)


def _by_typecheck_forward(call: FunctionCall) -> Any:
    try:
        with enter(call.scope.replace(phase=Phase.DECLARATION, call=call)):
            _require_specs(call)
            result = call.cls.typecheck_forward(*call.args, **call.kwargs)
    except SpmdTypeError as error:
        fail(call.scope, error)
        ran = call.inner or call
        if ran is call:
            call.run_forward()
        give_up(ran)
        return ran.result
    if call.inner is not None:
        call.inner.sign()
    return result


def _by_decomposition(call: FunctionCall) -> Any:
    def stand_in(tensor: Tensor) -> Tensor:
        with DisableTorchFunction():
            meta = torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)
            meta = meta.clone() if meta.requires_grad and not tensor.is_leaf else meta
            if (typ := read(tensor)) is not None:
                memory.stamp(meta, typ)
        return meta

    with undispatched():
        args, kwargs = pytree.tree_map_only(Tensor, stand_in, (tuple(call.args), call.kwargs))
        models, structure = pytree.tree_flatten(decompositions[call.cls](*args, **kwargs))
    outputs, real_structure = pytree.tree_flatten(call.run_forward())
    call.forget_body()
    if structure != real_structure:
        message = (
            f"the decomposition of `{call.cls.__name__}` and its forward return different things"
        )
        notes = [
            f"{len(models)} value(s) in {structure}, against {len(outputs)} in {real_structure}"
        ]
        fail(call.scope, refusal(Code.BAD_DECLARATION, message, notes=notes))
        give_up(call)
        return call.result
    for output, model in zip(outputs, models, strict=True):
        if isinstance(output, Tensor):
            stamp_output(call, output, memory.type_of(model) or UNKNOWN)
    call.sign()
    return call.result


def stamp_output(call: FunctionCall, output: Tensor, typ: TensorType) -> None:
    origin = Origin(f"returned by `{call.cls.__name__}`")
    if call.has_input(output):
        memory.record_write(output, typ, origin)
    else:
        memory.stamp(output, typ, origin)


def as_local(call: FunctionCall) -> Any:
    """Like an op that is linear in nothing. Its sharding is what its body does to its inputs'."""
    scope = call.scope
    if scope.follows and any(typ and P in typ.axes.values() for typ in call.input_types):
        return by_following(call)  # A Function that a backward applies to a gradient.
    call.run_forward(local=scope.local)
    with unchecked(scope):
        outputs = tensors_in(call.result)
        followed = [memory.type_of(output) for output in outputs]
        call.forget_body()
        try:
            types = _local_types(call, outputs, followed)
        except Conflict as conflict:
            refuse(scope, conflict, call.cls.__name__, call.inputs, (call.args, call.kwargs))
            give_up(call)
            return call.result
        for output, typ in zip(outputs, types, strict=True):
            stamp_output(call, output, typ)
    call.sign()
    return call.result


def _local_types(
    call: FunctionCall, outputs: Sequence[Tensor], followed: Sequence[TensorType | None]
) -> list[TensorType]:
    scope, operands = call.scope, []
    handed_on = [_same_input(call, output) for output in outputs]
    if all(handed_on) and not any(typ and P in typ.axes.values() for typ in handed_on):
        return [typ for typ in handed_on if typ]
    differentiable = call.is_differentiable
    for at, (tensor, typ) in enumerate(zip(call.inputs, call.input_types, strict=True)):
        try:
            operands.append(Operand(on_mesh(scope, typ), differentiable and requires_grad(tensor)))
        except Conflict as conflict:
            conflict.culprits = (at,)
            raise
    typ = infer(scope, operands, ()).replace(literal=())
    axes = [axis for axis, kind in typ.axes.items() if kind is V and scope.is_global(axis)]
    if not axes:
        return [typ] * len(outputs)
    if not scope.follows:
        require_specs([None if o.type and o.type.open else o.type for o in operands], axes)
    return [_with_sharding(call, typ, axes, body or UNKNOWN) for body in followed]


def _same_input(call: FunctionCall, output: Tensor) -> TensorType | None:
    """The type of the input that `output` merely is."""
    for tensor, typ in zip(call.inputs, call.input_types, strict=True):
        if (
            tensor is not output
            and memory.same_storage(tensor, output)
            and memory.region_of(tensor) == memory.region_of(output)
        ):
            return typ
    return None


def _with_sharding(
    call: FunctionCall, typ: TensorType, axes: Sequence[Any], body: TensorType
) -> TensorType:
    # An opaque kernel that fills `empty_like(x)` is taken to keep the sharding of `x`.
    decided = [a for a in axes if a in body.sharded or body.known(a) not in (None, V)]
    if len(decided) < len(axes) and not body.is_zero:
        if call.objection is not None and call.objection[0].code.layer is Layer.GLOBAL_RULES:
            conflict, op = call.objection
            raise Conflict(
                conflict.code,
                f"`{{op}}` is declared local, but its forward cannot run on the pieces that "
                f"`{{axis}}` makes: see its call of `{verbatim(op)}`",
                conflict.axis,
                why=conflict.code.title,
                help="gather the input first, or declare the Function with a `spmd_typecheck`",
                error_class=conflict.error_class,
            )
        session_of(call.scope).unverified(f"the sharding of `{call.cls.__name__}` is unknown")
        typ = typ.replace(open=True)
    kinds = {axis: body.axes[axis] for axis in decided if body.content is Content.DATA}
    return typ.with_axes({a: k for a, k in kinds.items() if k is P}).replace(spec=body.spec)


def by_following(call: FunctionCall) -> Any:
    """The outputs have the types that the body gives them."""
    call.run_forward(local=call.scope.local)
    call.sign(verified=False)
    return call.result


@rule_for("torch.nn.modules._functions.BackwardHookFunction")
def as_identity(call: FunctionCall) -> Any:
    """For a Function that returns its tensor arguments, in order, and their gradients too."""
    outputs = tensors_in(call.run_unchecked())
    for output, typ in zip(outputs, call.input_types, strict=False):
        if typ is not None and not is_dtensor(output):
            memory.stamp(output, typ)
    call.sign()
    return call.result


@rule_for(
    "torch.cuda.graphs.make_graphed_callables.<locals>.make_graphed_autograd_function"
    ".<locals>.Graphed"
)
def _as_graph(call: FunctionCall) -> Any:
    """Its backward was captured on gradients that had no types."""
    session_of(call.scope).lose_sight(call.scope, doubts.GRAPHED_CALLABLE)
    call.run_forward()
    give_up(call)
    return call.result


def _undeclared(call: FunctionCall) -> Any:
    scope, name = call.scope, call.cls.__name__
    call.run_forward()
    if scope.strict:
        error = refusal(
            Code.UNDECLARED_FUNCTION,
            f"the autograd Function `{name}` has no declared type",
            help="if it does not communicate, decorate it with @register_local_autograd_function\n"
            "if it is a collective, with @typed_collective(axis, src=..., dst=...)\n"
            "otherwise give it a `spmd_typecheck`",
        )
        fail(scope, error)
    session_of(scope).unverified(f"the autograd Function `{name}` has no declared type")
    mark(tensors_in(call.result), Gap(doubts.undeclared_function(name)))
    give_up(call)
    return call.result
