"""The effect of a call on types."""

from __future__ import annotations

import abc
import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Final, TypeAlias

from ..._core.axis_types import AxisType, PerMeshAxisSpmdType, R, Shard, V, to_local_type
from ..._core.distributed_calls import REDUCING, REPLICATING
from ..._core.rules.transitions import redistribution
from ..source.scopes import LexicalScope, last_name
from .axes import EVERY_AXIS, WORLD, Axis, is_getter, mesh_name
from .collectives import CollectiveUse, Family, argument
from .declarations import declaration
from .expressions import Expressions
from .ops import JOIN, NONLINEAR, NONLINEAR_LAYERS, OP_MODULES, OPS, KnownOp, is_harmless
from .rules import TypedExpression, retyped
from .values import NOT_CONSTANT, UNKNOWN, Fact, StaticValue, memory_of

Given: TypeAlias = Mapping[ast.AST | None, StaticValue]
"""The value of each argument of a call, by its node."""


class CallEvaluator(Expressions):
    @abc.abstractmethod
    def follow(
        self, node: ast.Call, callee: LexicalScope, implicit: int, given: Given
    ) -> StaticValue | None:
        """The result of a function of this file, or None if it is not followed."""

    def call(self, node: ast.Call) -> StaticValue:
        name, target = self.program.names.get(node, ""), node.func
        is_method = not name and isinstance(target, ast.Attribute)
        receiver = self.operand(getattr(target, "value", target) if is_method else target)
        nodes = (*node.args, *(keyword.value for keyword in node.keywords))
        given: Given = {each: self.evaluate(each) for each in nodes}
        if use := self.program.uses.get(node):
            typed = use.collective.family in (Family.TYPED, Family.RULE)
            return self._typed(use, given) if typed else self._untyped(use, given)
        if axis := mesh_name(node):
            return StaticValue(axis=Axis(axis))
        if is_getter(node):
            getter, suffix = receiver.value.axis, f".{last_name(node)}()" if is_method else "()"
            return StaticValue(axis=getter and getter.member(suffix))
        if name.startswith("spmd_types."):
            result = self._annotation(node, name.removeprefix("spmd_types."), given)
        elif not name and (callee := self.program.callee(node, self.scope)):
            if last_name(node) == "apply":
                result = self._declared(node, *callee, given)
            else:
                result = self.follow(node, *callee, {**given, node.func: receiver.value})
        else:
            result = self._torch(node, name, receiver if is_method else None, given)
        if result is not None:
            return result
        if any(self._is_closure(each) for each in (target, *nodes)):
            self.state.forget(lambda *_: True)
        self.escape([receiver.value, *given.values()])
        if is_method and last_name(node) in ("append", "extend", "insert", "update", "setdefault"):
            self.state.store(memory_of(given.values()), receiver.value.memory)
        return StaticValue(frozenset({node}))

    def _is_closure(self, node: ast.AST) -> bool:
        """Whether it is a function that sees the variables that we follow."""
        found = self.program.outline.scopes.get(node) or self.program.definition(node, self.scope)
        return found is not None and found.parent is self.scope and not found.is_class

    def _torch(
        self, node: ast.Call, name: str, receiver: TypedExpression | None, given: Given
    ) -> StaticValue | None:
        word = name.rpartition(".")[2] or last_name(node)
        operands = [TypedExpression(each, given[each]) for each in node.args]
        if name == "torch.autograd.backward" or (receiver and word == "backward"):
            self._backward(node, [receiver, *operands] if receiver else operands)
            return None
        if self._layer(node.func) in NONLINEAR_LAYERS:
            return self.apply(node, word, NONLINEAR, [*operands, TypedExpression(node, UNKNOWN)])
        is_tensor = receiver is not None and bool(receiver.value.facts)
        if receiver is not None:
            # Another kind of object may have a method of the same name.
            may_write = word.endswith("_") or any(each.is_typed for each in given.values())
            if not is_tensor and may_write and word != "wait":
                return None
            operands.insert(0, receiver)
        if not (is_tensor or ((name or receiver) and is_harmless(name, word))):
            return None
        if argument(node, "out") is not None or any(type(a) is ast.Starred for a in node.args):
            return None
        is_torch = receiver or name.rpartition(".")[0] in OP_MODULES or word == "wait_tensor"
        op = OPS.get(word.removesuffix("_")) if is_torch else None
        if op is None or (receiver and word == "where"):
            if word.endswith("_"):
                return None
            return StaticValue(
                memory_of([*given.values(), *(each.value for each in operands)]) | {node}
            )
        result = self._operation(node, word, op, operands, given)
        if word.endswith("_") and operands:
            self.write(operands[0].value)
            result = replace(result, memory=operands[0].value.memory)
            self.relabel(operands[0].node, result)
        return result

    def _operation(
        self,
        node: ast.Call,
        word: str,
        op: KnownOp,
        positional: list[TypedExpression],
        given: Given,
    ) -> StaticValue:
        keywords = {
            each.arg: TypedExpression(each.value, given[each.value]) for each in node.keywords
        }
        if rounding := keywords.pop("rounding_mode", None):
            if rounding.value.constant is NOT_CONSTANT:
                return StaticValue(frozenset({node}))
            op = op if rounding.value.constant is None else NONLINEAR
        if op.operands is None:
            everything = (*positional, *keywords.values())
            operands = [each for each in everything if each.value.constant is NOT_CONSTANT]
            return self.apply(node, word, op, operands)
        named = dict(zip(op.operands, positional, strict=False)) | keywords
        operands = [named.get(each, TypedExpression(node, UNKNOWN)) for each in op.operands]
        if word == "linear" and named.get("bias", _ABSENT).value.constant is None:
            operands, op = operands[:2], OPS["matmul"]
        if op is JOIN:
            listed, items = operands[0].node, operands[0].value.items or ()
            nodes = getattr(listed, "elts", [listed] * len(items))
            operands = list(map(TypedExpression, nodes, items))
            op = KnownOp(None, [frozenset(range(len(items)))])
        return self.apply(node, word, op, operands)

    def _layer(self, target: ast.AST) -> str:
        """The class of which `target` is an instance, if it is assigned in one place only."""
        binding, scope = None, self.scope
        if isinstance(target, ast.Name):
            binding, scope = self.scope.sole_binding(target.id)
        elif isinstance(target, ast.Attribute) and (cls := self.scope.class_of(target.value)):
            assigned = cls.attributes.get(target.attr, [])
            binding, scope = assigned[0] if len(assigned) == 1 else (None, scope)
        return scope.qualify(binding.func) if isinstance(binding, ast.Call) else ""

    def _backward(self, node: ast.Call, positional: list[TypedExpression]) -> None:
        has_seed = any(argument(node, seed) for seed in ("gradient", "grad_tensors"))
        if len(positional) == 1 and not has_seed:
            loss = positional[0]
            for value in loss.value.items or [loss.value]:
                with self.checking():
                    self.rules.loss(node, TypedExpression(loss.node, value))

    def _typed(self, use: CollectiveUse, given: Given) -> StaticValue:
        def kind(name: str, default: PerMeshAxisSpmdType | None) -> PerMeshAxisSpmdType | None:
            node = use.argument(name)
            return default if node is None else _as_type(given.get(node, UNKNOWN))

        src, dst = kind("src", use.collective.src), kind("dst", use.collective.dst)
        x = _operand(use.argument("x"), use.call, given)
        axis = given.get(use.argument("group"), UNKNOWN).axis
        op = use.collective.op
        if src is not None and dst is not None:
            op = redistribution(src, dst) if op == "redistribute" else op
            known = len(self.found)
            with self.checking():
                self.rules.pair(use, src, dst, expert_mode=use.flag("expert_mode") is not False)
            if len(self.found) > known:
                return UNKNOWN
        if use.collective.family is Family.RULE:
            self.escape(list(given.values()))
            return UNKNOWN
        reduction = use.reduction or ("unknown" if use.argument("op") else "sum")
        result = self._move(use.call, x, axis, src, dst, reduction if op in REDUCING else None)
        if op in ("convert", "reinterpret", "redistribute") or use.flag("inplace") is not False:
            result = replace(result, memory=x.value.memory | result.memory)
        if use.flag("inplace") is not False:
            self.write(x.value)
            self.relabel(x.node, result if use.flag("inplace") else result.blurred())
        return result

    def _move(
        self,
        node: ast.Call,
        x: TypedExpression,
        axis: Axis | None,
        src: PerMeshAxisSpmdType | None,
        dst: PerMeshAxisSpmdType | None,
        reduction: str | None,
    ) -> StaticValue:
        if src is not None:
            with self.checking():
                gradless = replace(x.value, gradless=x.value.gradless or self.no_grad)
                self.rules.source(
                    node, x._replace(value=gradless), axis, src, dst, reduction=reduction
                )
        new = None if dst is None else Fact(to_local_type(dst), node)
        facts = {} if self.paused else retyped(x.value.facts, axis, new)
        return StaticValue(frozenset({node}), facts, x.value.gradless or self.no_grad)

    def _untyped(self, use: CollectiveUse, given: Given) -> StaticValue:
        collective, group = use.collective, use.argument("group")
        axis = WORLD if group is None else given.get(group, UNKNOWN).axis
        x = _operand(use.argument("x"), use.call, given)
        with self.checking():
            self.rules.untyped_collective(use, x, axis)
        fact = Fact(R, use.call, raw=use.reduction or collective.op)
        facts = retyped(x.value.facts, axis, fact if collective.op in REPLICATING else None)
        result = StaticValue(frozenset({use.call}), {} if self.paused else facts, gradless=True)
        if collective.family is not Family.RAW and "out" not in collective.parameters:
            is_tensor = collective.family is Family.FUNCTIONAL or collective.op != "all_gather"
            return result if is_tensor else result.blurred()
        if "out" in collective.parameters:
            buffer = given.get(use.argument("out"))
            self.state.overwrite(buffer.memory if buffer else memory_of(given.values()))
        elif collective.in_place:
            self.state.overwrite(x.value.memory if x.node in given else memory_of(given.values()))
            self.relabel(x.node, replace(result, memory=x.value.memory))
        return UNKNOWN

    def _declared(
        self, node: ast.Call, forward: LexicalScope, implicit: int, given: Given
    ) -> StaticValue | None:
        """The result of `Function.apply`, by the class's declaration."""
        cls = self.program.definition(getattr(node.func, "value", node), self.scope)
        declared = cls and declaration(self.program, cls)
        parameters = forward.parameters[implicit:]
        if not declared or declared.tensor not in parameters:
            return None
        if isinstance(declared.axis, str):
            axis = given.get(argument(node, declared.axis, parameters), UNKNOWN).axis
        else:
            axis = declared.axis
        x = _operand(argument(node, declared.tensor, parameters), node, given)
        reduction = "sum" if declared.op in REDUCING else None
        result = self._move(node, x, axis, declared.src, declared.dst, reduction)
        self.escape(list(given.values()))  # Its forward may work in place.
        return result

    def _annotation(self, node: ast.Call, name: str, given: Given) -> StaticValue | None:
        values = [given[each] for each in node.args]
        if name in ("S", "Shard"):
            dim = next(iter(given.values()), UNKNOWN).constant
            return StaticValue(constant=Shard(dim)) if type(dim) is int else UNKNOWN
        if name == "is_type_checking":
            return StaticValue(constant=not self.paused)
        if name in ("MeshAxis.of", "normalize_axis", "SpmdType") and len(values) == 1:
            return values[0]
        if name in ("assert_type", "assert_local_type") and values:
            declared = _declared_types(list(given.values())[1:])
            return self._assert(node, TypedExpression(node.args[0], values[0]), declared)
        if name == "mutate_type" and values:
            axis = given.get(argument(node, "group", ("x", "group")), UNKNOWN).axis
            dst = _as_type(given.get(argument(node, "dst"), UNKNOWN))
            new = None if dst is None else Fact(to_local_type(dst), node)
            result = replace(values[0], facts=retyped(values[0].facts, axis, new))
            self.write(values[0])
            self.relabel(node.args[0], result)
            return result
        is_context = name in ("no_typecheck", "local", "typecheck", "trace")
        return UNKNOWN if is_context or is_harmless(f"spmd_types.{name}", name) else None

    def _assert(
        self, node: ast.Call, x: TypedExpression, declared: Mapping[Axis, AxisType]
    ) -> StaticValue:
        if x.value.items is not None:
            nodes = getattr(x.node, "elts", [node] * len(x.value.items))
            pairs = zip(nodes, x.value.items, strict=True)
            items = tuple(self._assert(node, TypedExpression(*pair), declared) for pair in pairs)
            result = replace(x.value, items=items)
        else:
            with self.checking():
                self.rules.assertion(node, x, declared)
            # An axis that goes by another name here may turn from V to P, unseen.
            may_change = not declared or any(kind is AxisType.P for kind in declared.values())
            kept = {
                axis: fact
                for axis, fact in x.value.facts.items()
                if not (fact.raw or EVERY_AXIS in (axis, *declared))
                and not (may_change and fact.kind is V)
            }
            if may_change:
                self.state.forget(
                    lambda _, other: (
                        other.memory & x.value.memory
                        and any(fact.kind is V for fact in other.facts.values())
                    )
                )
            facts = {axis: Fact(kind, node) for axis, kind in declared.items()}
            result = replace(x.value, facts=kept | facts)
        self.relabel(x.node, result)
        return result


_ABSENT: Final = TypedExpression(ast.Constant(None), StaticValue(constant=None))


def _operand(node: ast.AST | None, call: ast.Call, given: Given) -> TypedExpression:
    return TypedExpression(node or call, given.get(node, UNKNOWN))


def _as_type(value: StaticValue) -> PerMeshAxisSpmdType | None:
    return value.constant if isinstance(value.constant, AxisType | Shard) else None


def _declared_types(arguments: list[StaticValue]) -> dict[Axis, AxisType]:
    """What the types given to `assert_type` surely say."""
    if len(arguments) == 1 and isinstance(arguments[0].constant, AxisType):
        return {EVERY_AXIS: arguments[0].constant}
    declared: dict[Axis, AxisType] = {}
    for each in arguments:
        for key, item in zip(each.keys or (), each.items or (), strict=False):
            if key.axis is None:
                declared.clear()  # Such as `**others`, which overrides what came before.
            elif (kind := _as_type(item)) is not None:
                declared[key.axis] = to_local_type(kind)
            else:
                declared.pop(key.axis, None)
    return declared
