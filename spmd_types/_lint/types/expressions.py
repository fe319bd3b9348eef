"""The values of expressions other than calls, and assignment."""

from __future__ import annotations

import abc
import ast
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from ..._core.diagnostics.diagnostic import Diagnostic
from ..source.program import Program
from ..source.scopes import LexicalScope
from .axes import WORLD, Axis, fixed_axis, mesh_name
from .declarations import TYPE_NAMES
from .ops import NONLINEAR, OPS, VIEW, VIEW_ATTRIBUTES, KnownOp
from .rules import Objection, Rules, TypedExpression
from .values import NOT_CONSTANT, UNKNOWN, Place, State, StaticValue, join, memory_of

MOST_STEPS: Final = 200_000
"""For one function, with its loops and callees. A step is an expression, or a few variables."""
MOST_STEPS_IN_A_FILE: Final = 2 * MOST_STEPS
_MOST_ITEMS: Final = 64

OPERATORS: Final[dict[type, tuple[str, KnownOp]]] = {
    ast.Add: ("+", OPS["add"]),
    ast.Sub: ("-", OPS["sub"]),
    ast.Mult: ("*", OPS["mul"]),
    ast.Div: ("/", OPS["div"]),
    ast.MatMult: ("@", OPS["matmul"]),
    ast.Pow: ("**", NONLINEAR),
    ast.FloorDiv: ("//", NONLINEAR),
    ast.Lt: ("<", NONLINEAR),
    ast.LtE: ("<=", NONLINEAR),
    ast.Gt: (">", NONLINEAR),
    ast.GtE: (">=", NONLINEAR),
}


class TooComplex(Exception):
    pass


class Expressions(abc.ABC):
    """Evaluates in `self.state`, which it changes as the program would."""

    def __init__(self, program: Program, scope: LexicalScope) -> None:
        self.program, self.scope = program, scope
        self.rules = Rules(program)
        self.state = State()
        self.found: list[tuple[Diagnostic, int]] = []
        """Each finding, and the number of undecided tests on the way to it."""
        self.paused = False
        self.no_grad = False
        self.types_made = 0
        self.steps = 0

    @abc.abstractmethod
    def call(self, node: ast.Call) -> StaticValue: ...

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise TooComplex

    def spend_on(self, state: State) -> None:
        self.spend(1 + len(state.values) // 32)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """An objection ends the block and becomes a finding."""
        try:
            yield
        except Objection as objection:
            if not self.paused:
                self.found.append((objection.finding, self.state.conditions))

    def evaluate(self, node: ast.AST) -> StaticValue:
        self.spend(1)
        match node:
            case ast.Constant(value=constant):
                axis = Axis(constant) if isinstance(constant, str) else None
                return StaticValue(constant=constant, axis=WORLD if constant is None else axis)
            case ast.Name() | ast.Attribute():
                return self._load(node)
            case ast.Call():
                return self.call(node)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._binary(node, op, self.operand(left), self.operand(right))
            case ast.UnaryOp():
                return self._unary(node)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Tuple(parts) | ast.List(parts):
                items = tuple(map(self.evaluate, parts))
                is_listed = not any(isinstance(part, ast.Starred) for part in parts)
                return _container(node, items, None) if is_listed else _holding(node, items)
            case ast.Dict(names, parts):
                keys = tuple(UNKNOWN if key is None else self.evaluate(key) for key in names)
                return _container(node, tuple(map(self.evaluate, parts)), keys)
            case ast.IfExp(test, body, orelse):
                truth = self.truth(test)
                if truth is None:
                    return self._one_of(body, orelse)
                return self.evaluate(body if truth else orelse)
            case ast.BoolOp():
                return self._boolean(node)
            case ast.NamedExpr(target, value):
                return self.assign(target, self.evaluate(value))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node)
            case ast.Lambda():
                return _holding(node, ())
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        values = list(map(self.evaluate, parts))
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
            self.escape(values)
        return _holding(node, values)

    def operand(self, node: ast.AST) -> TypedExpression:
        return TypedExpression(node, self.evaluate(node))

    def truth(self, test: ast.expr) -> bool | None:
        constant = self.evaluate(test).constant
        return None if constant is NOT_CONSTANT else bool(constant)

    def apply(
        self, node: ast.expr | ast.stmt, name: str, op: KnownOp, operands: Sequence[TypedExpression]
    ) -> StaticValue:
        memory = operands[0].value.memory if op.aliases and operands else frozenset({node})
        if not self.paused and any(operand.value.facts for operand in operands):
            tensors = [operand.value for operand in operands if operand.value.facts]
            gradless = self.no_grad or name == "detach" or all(each.gradless for each in tensors)
            with self.checking():
                in_backward = self.scope.name == "backward"
                facts = self.rules.operation(node, name, op, operands, in_backward=in_backward)
                return StaticValue(memory, facts, gradless)
        return StaticValue(memory)

    def place(self, node: ast.AST) -> Place | None:
        path = ""
        while isinstance(node, ast.Attribute):
            path = f".{node.attr}{path}"
            node = node.value
        return (self.scope.owner(node.id), node.id + path) if isinstance(node, ast.Name) else None

    def assign(self, target: ast.AST, value: StaticValue) -> StaticValue:
        self.spend_on(self.state)
        if isinstance(target, ast.Tuple | ast.List):
            items = value.items if value.keys is None else None
            if items is None or len(items) != len(target.elts):
                items = (StaticValue(value.memory),) * len(target.elts)
            for part, item in zip(target.elts, items, strict=True):
                self.assign(part, item)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, StaticValue(value.memory))
        elif isinstance(target, ast.Subscript | ast.Attribute):
            base = self.evaluate(target.value)
            if isinstance(target, ast.Subscript) or target.attr == "data":
                self.write(base)
            else:
                self.state.drop(lambda place: target.attr in place[1].split(".")[1:])
                self.relabel(target, replace(value, memory=value.memory | base.memory))
            self.state.store(value.memory, base.memory)
        elif isinstance(target, ast.Name):
            owner, prefix = self.scope.owner(target.id), f"{target.id}."
            self.state.drop(lambda place: place[0] is owner and place[1].startswith(prefix))
            axis = value.axis or Axis(target.id, object())
            self.relabel(
                target,
                replace(value, memory=value.memory or frozenset({(owner, target.id)}), axis=axis),
            )
        return value

    def relabel(self, node: ast.AST, value: StaticValue) -> None:
        """Record what is now known of the object that `node` evaluated to."""
        if place := self.place(node):
            self.state.values[place] = value
            self.types_made += value.is_typed

    def write(self, target: StaticValue) -> None:
        """Something is written into `target`. Unannotated tensors may alias it in unseen ways."""
        self.spend_on(self.state)
        self.state.overwrite(target.memory)
        self.state.forget(lambda _, value: value.is_raw)

    def escape(self, values: Sequence[StaticValue]) -> None:
        """Unknown code runs. It may change these values, and whatever it can reach without us."""
        self.write(StaticValue(memory_of(values)))
        self.state.drop(lambda place: "." in place[1])

    def _load(self, node: ast.Name | ast.Attribute) -> StaticValue:
        place = self.place(node)
        if place is not None and place in self.state.values:
            return self.state.values[place]
        if name := self.scope.qualify(node):
            if name == "spmd_types.TYPE_CHECKING":
                return StaticValue(constant=True)
            return StaticValue(constant=TYPE_NAMES.get(name, NOT_CONSTANT), axis=self._fixed(node))
        if isinstance(node, ast.Name):
            return self._outer(node)
        base = self.operand(node.value)
        if node.attr in VIEW_ATTRIBUTES:
            return self.apply(node, "detach" if node.attr == "data" else node.attr, VIEW, [base])
        if node.attr in ("shape", "dtype", "device", "ndim"):
            return UNKNOWN
        owner = base.value.axis
        return StaticValue(base.value.memory, axis=owner and owner.member(f".{node.attr}"))

    def _outer(self, node: ast.Name) -> StaticValue:
        """A variable that was not assigned on the way here."""
        binding, owner = self.scope.sole_binding(node.id)
        if owner is not self.scope and isinstance(binding, ast.Dict) and node.id.isupper():
            parts = list(zip(binding.keys, binding.values, strict=True))
            keys = tuple(
                StaticValue(axis=fixed_axis(key, owner) if key else None) for key, _ in parts
            )
            kinds = (TYPE_NAMES.get(owner.qualify(part), NOT_CONSTANT) for _, part in parts)
            return _container(binding, tuple(StaticValue(constant=kind) for kind in kinds), keys)
        return StaticValue(
            frozenset({(self.scope.owner(node.id), node.id)}), axis=self._fixed(node)
        )

    def _fixed(self, node: ast.expr) -> Axis | None:
        return fixed_axis(node, self.scope)

    def _binary(
        self, node: ast.expr, op: ast.AST, left: TypedExpression, right: TypedExpression
    ) -> StaticValue:
        first, second = left.value.constant, right.value.constant
        if isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
            if first is NOT_CONSTANT or second is NOT_CONSTANT:
                return UNKNOWN
            return StaticValue(constant=(first == second) == isinstance(op, ast.Is | ast.Eq))
        if type(op) not in OPERATORS or left.value.items or right.value.items:
            return _holding(node, [left.value, right.value])
        return self.apply(node, *OPERATORS[type(op)], [left, right])

    def _unary(self, node: ast.UnaryOp) -> StaticValue:
        inner = self.operand(node.operand)
        constant = inner.value.constant
        if isinstance(node.op, ast.Not):
            return UNKNOWN if constant is NOT_CONSTANT else StaticValue(constant=not constant)
        if not isinstance(node.op, ast.USub):
            return StaticValue(inner.value.memory)
        if isinstance(constant, int | float):
            return StaticValue(constant=-constant)
        return self.apply(node, "-", OPS["neg"], [inner])

    def _subscript(self, node: ast.Subscript) -> StaticValue:
        base, index = self.operand(node.value), self.evaluate(node.slice)
        items, at = base.value.items, index.constant
        if items and base.value.keys is None and isinstance(at, int) and abs(at) < len(items):
            return items[at]
        # Any other index may depend on the rank.
        if base.value.facts and not any(
            isinstance(part, ast.Name) for part in ast.walk(node.slice)
        ):
            return self.apply(node, "[]", VIEW, [base])
        name = mesh_name(node)
        return StaticValue(base.value.memory, axis=Axis(name) if name else None)

    def _one_of(self, *nodes: ast.expr | None) -> StaticValue:
        """Evaluate one of `nodes`, not knowing which. None is to do nothing."""
        before, states, result = self.state, [], None
        for node in nodes:
            self.spend_on(before)
            self.state = before.fork(1)
            value = UNKNOWN if node is None else self.evaluate(node)
            result = value if result is None else result.join(value)
            states.append(self.state)
        self.state = join(states) or before
        self.state.conditions = before.conditions
        return result or UNKNOWN

    def _boolean(self, node: ast.BoolOp) -> StaticValue:
        for at, part in enumerate(node.values):
            value = self.evaluate(part)
            if value.constant is NOT_CONSTANT and part is not node.values[-1]:
                return _holding(
                    node, [value, *(self._one_of(p, None) for p in node.values[at + 1 :])]
                )
            if bool(value.constant) == isinstance(node.op, ast.Or):
                break
        return value

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> StaticValue:
        before = self.state
        self.spend_on(before)
        self.state = before.fork(1)
        for loop in node.generators:
            self.assign(loop.target, StaticValue(self.evaluate(loop.iter).memory))
            for test in loop.ifs:
                self.evaluate(test)
        parts = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        values = list(map(self.evaluate, parts))
        self.state = join([before, self.state]) or before
        self.state.conditions = before.conditions
        return _holding(node, values)


def _holding(node: ast.AST, values: Sequence[StaticValue]) -> StaticValue:
    """An unknown object, through which `values` may be reached."""
    return StaticValue(memory_of(values) | {node})


def _container(
    node: ast.AST, items: tuple[StaticValue, ...], keys: tuple[StaticValue, ...] | None
) -> StaticValue:
    whole = _holding(node, items)
    # Two levels are enough for `return (a, b), c`, and keep `x = [x, x]` from doubling.
    is_deep = any(inner.items for item in items for inner in item.items or ())
    return whole if is_deep or len(items) > _MOST_ITEMS else replace(whole, items=items, keys=keys)
