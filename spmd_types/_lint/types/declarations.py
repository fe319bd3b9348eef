"""What an autograd Function says about itself."""

from __future__ import annotations

import ast
from typing import Final, NamedTuple

from ..._core.axis_types import AxisType, PerMeshAxisSpmdType, Shard
from ..._core.rules.transitions import redistribution
from ..source.program import Program
from ..source.scopes import LexicalScope
from .axes import Axis, fixed_axis
from .collectives import Family, argument

TYPE_NAMES: Final = {
    f"spmd_types.{name}": kind
    for kind, long_name in zip(
        AxisType, ("Replicate", "Invariant", "Varying", "Partial"), strict=True
    )
    for name in (kind.name, long_name)
}
_LOCAL: Final = "spmd_types.register_local_autograd_function"


class Declaration(NamedTuple):
    """That a Function is one collective or conversion, and nothing else."""

    call: ast.Call
    op: str
    src: PerMeshAxisSpmdType
    dst: PerMeshAxisSpmdType
    tensor: str
    """The parameter of `forward` that is moved."""
    axis: Axis | str | None
    """The axis, or the parameter of `forward` that holds it."""


def is_function(program: Program, cls: LexicalScope) -> bool:
    return cls.is_class and any(
        each.parent and each.parent.qualify(base) == "torch.autograd.Function"
        for each in program.ancestry(cls)
        for base in getattr(each.node, "bases", ())
    )


def declared_local(program: Program) -> set[LexicalScope | None]:
    """The classes given to `register_local_autograd_function`, as a call or as a decorator."""
    found: set[LexicalScope | None] = set()
    for scope in program.scopes:
        given = (a for call in scope.calls if program.names[call] == _LOCAL for a in call.args)
        found.update(program.definition(each, scope) for each in given)
        decorators = getattr(scope.node, "decorator_list", ())
        if scope.parent and _LOCAL in map(scope.parent.qualify, decorators):
            found.add(scope)
    return found


def forward_inputs(program: Program, cls: LexicalScope) -> list[str]:
    forward = program.method(cls, "forward")
    has_context = not program.method(cls, "setup_context")
    return forward.parameters[has_context:] if forward else []


def declaration(program: Program, cls: LexicalScope) -> Declaration | None:
    inputs = forward_inputs(program, cls)
    if not inputs or not cls.parent:
        return None
    for call in getattr(cls.node, "decorator_list", ()):
        if program.names.get(call) == "spmd_types.typed_collective":
            src, dst = (written_type(argument(call, end), cls.parent) for end in ("src", "dst"))
            given = argument(call, "axis", ["axis"])
            name = given.value if isinstance(given, ast.Constant) else None
            axis = None if not isinstance(name, str) else name if name in inputs else Axis(name)
            if src is None or dst is None:
                return None
            tensor = next((each for each in inputs if each != name), "")
            return Declaration(call, redistribution(src, dst), src, dst, tensor, axis)
    hook = program.method(cls, "spmd_typecheck")
    return _hook_declaration(program, hook, inputs) if hook else None


def _hook_declaration(
    program: Program, hook: LexicalScope, inputs: list[str]
) -> Declaration | None:
    calls = [call for call in hook.calls if not _is_shard(call, hook)]
    use = program.uses.get(calls[0]) if len(calls) == 1 and not hook.branches else None
    if use is None or use.collective.family is not Family.RULE:
        return None
    src, dst = (
        default if (given := use.argument(end)) is None else written_type(given, hook)
        for end, default in (("src", use.collective.src), ("dst", use.collective.dst))
    )
    x, group = use.argument("x"), use.argument("group")
    if src is None or dst is None or not isinstance(x, ast.Name) or x.id not in inputs:
        return None
    axis: Axis | str | None = fixed_axis(group, hook)
    if isinstance(group, ast.Name) and group.id in inputs:
        axis = group.id
    elif isinstance(axis, Axis) and axis.identity is not None:
        axis = None
    return Declaration(use.call, use.collective.op, src, dst, x.id, axis)


def written_type(node: ast.AST | None, scope: LexicalScope) -> PerMeshAxisSpmdType | None:
    if isinstance(node, ast.Call) and _is_shard(node, scope):
        dim = argument(node, "dim", ["dim"])
        sign, dim = (-1, dim.operand) if isinstance(dim, ast.UnaryOp) else (1, dim)
        number = dim.value if isinstance(dim, ast.Constant) else None
        return Shard(sign * number) if type(number) is int else None
    return None if node is None else TYPE_NAMES.get(scope.qualify(node))


def _is_shard(call: ast.Call, scope: LexicalScope) -> bool:
    return scope.qualify(call.func) in ("spmd_types.S", "spmd_types.Shard")
