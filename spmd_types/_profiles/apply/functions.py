"""Typing one call of a Function by its recorded signature, and holding its body to that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from ..._checker.autograd.function_call import FunctionCall
from ..._checker.autograd.function_rules import give_up, stamp_output
from ..._checker.errors import refuse
from ..._checker.mode import unchecked
from ..._checker.operands import on_mesh, read
from ..._checker.ops.plan import infer
from ..._checker.session import session_of
from ..._core.axis_types import AxisType, I, P, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, verbatim
from ..._core.distributed_calls import COPYING, POINT_TO_POINT, REDUCING, REPLICATING
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.local import Operand
from ..._core.rules.moves import summed_twice
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.annotations.tensors import relabel
from ..._runtime.tags import OriginKind
from ..._torch.functorch import requires_grad
from ..observer import PROFILED
from ..profile import EACH_RESULT, IN_BACKWARD, IN_FORWARD, RESULT, Tree, Words, are_rivals
from .giving import Shards, kind_of, with_dims

_UNSEEN_BY_TYPES: Final = POINT_TO_POINT | (COPYING - REPLICATING)
"""These give V, but may be the steps of a ring that ends with equal values."""


class AppliedCall:
    def __init__(
        self,
        call: FunctionCall,
        arguments: Sequence[tuple[str, Any]],
        slots: Mapping[MeshAxis, Tree],
        unknown: Sequence[MeshAxis],
        shards: Shards,
    ) -> None:
        """The Function is local on the axes that have no `slots` and are not `unknown`."""
        self._call, self._slots, self._unknown, self._shards = call, slots, unknown, shards
        self._inputs = [(name, value) for name, value in arguments if isinstance(value, Tensor)]
        self.sent: list[tuple[str, MeshAxis]] = []
        self.has_conflict = any(
            are_rivals(words) and name not in (IN_FORWARD, IN_BACKWARD)
            for each in slots.values()
            for name, words in each.items()
        )

    def run(self) -> Any:
        call, scope = self._call, self._call.scope
        with unchecked(scope):
            fits = all(self._check_input(name, tensor) for name, tensor in self._inputs)
            call.input_types = [read(tensor) for tensor in call.inputs]
        result = call.run_forward()
        with unchecked(scope):
            results = enumerate(result if isinstance(result, tuple) else (result,))
            outputs = {at: value for at, value in results if isinstance(value, Tensor)}
            followed = {at: memory.type_of(output) or UNKNOWN for at, output in outputs.items()}
            call.forget_body()
            try:
                types = self._output_types(outputs, followed) if fits else None
            except Conflict as conflict:
                refuse(scope, conflict, call.cls.__name__, call.inputs, (call.args, call.kwargs))
                types = None
            for at, typ in (types or {}).items():
                stamp_output(call, outputs[at], typ)
        if types is None:
            give_up(call)
        else:
            call.sign()
        return result

    def _check_input(self, name: str, tensor: Tensor) -> bool:
        scope, blanks = self._call.scope, {}
        takes_gradient = requires_grad(tensor) and torch.is_grad_enabled()
        try:
            typ = on_mesh(scope, read(tensor))
            for axis, slots in self._slots.items():
                wanted, found = kind_of(slots.get(name), takes_gradient), typ.certain().known(axis)
                if wanted is not None and found is None:
                    blanks[axis] = V if wanted is P else wanted
                elif wanted and found and not (typ.is_zero or axis in typ.literal):
                    _require_fit(name, axis, wanted, found, takes_gradient)
            for axis, dim in self._dims(name).items():
                _require_dim(name, axis, dim, typ.sharded.get(axis, dim))
        except Conflict as conflict:
            refuse(scope, conflict, self._call.cls.__name__, [tensor])
            return False
        if blanks and takes_gradient and not isinstance(tensor, torch.nn.Parameter):
            relabel(
                tensor,
                memory.type_of(tensor),
                typ.firm().with_axes(blanks),
                PROFILED,
                OriginKind.PROFILED,
            )
        return True

    def _words(self, *names: str) -> dict[MeshAxis, Words]:
        """On each axis, those of the first of `names` that is there."""
        return {
            axis: next((slots[name] for name in names if name in slots), frozenset())
            for axis, slots in self._slots.items()
        }

    def _dims(self, *names: str) -> Mapping[MeshAxis, int]:
        """In local mode no op follows a dim, so none is claimed."""
        scope = self._call.scope
        return {} if scope.local else self._shards.dims(scope, self._words(*names))

    def _output_types(
        self, outputs: Mapping[int, Tensor], followed: Mapping[int, TensorType]
    ) -> dict[int, TensorType]:
        call, scope = self._call, self._call.scope
        decided = dict.fromkeys((*self._slots, *self._unknown), V)
        operands = [
            Operand(
                on_mesh(scope, typ).with_axes(decided), call.is_differentiable and requires_grad(x)
            )
            for x, typ in zip(call.inputs, call.input_types, strict=True)
        ]
        is_linear = len(operands) == 1 and call.objection is None
        local = infer(scope, operands, [frozenset({0})] * is_linear).firm()
        types = {}
        for at, output in outputs.items():
            kinds, names = {}, (f"{RESULT}.{at}", EACH_RESULT, RESULT)
            for axis, words in self._words(*names).items():
                if kind := kind_of(words, call.is_differentiable and requires_grad(output)):
                    kinds[axis] = kind
                    self._check_body(axis, kind, followed[at].certain().known(axis))
                else:
                    reason = f"the type of the result of `{call.cls.__name__}` is not yet known"
                    session_of(scope).unverified(reason)
            typ = local.with_axes(kinds)
            if blanks := decided.keys() - kinds.keys():
                typ = typ.without_axes(blanks)
            typ = with_dims(typ, self._dims(*names), output.ndim)
            types[at] = typ if scope.local else typ.replace(open=True)
        return types

    def _check_body(self, axis: MeshAxis, recorded: AxisType, found: AxisType | None) -> None:
        then = [set(each.split()) for each in self._slots[axis].get(IN_FORWARD, ())]
        now = {kind for kind, over in self.sent if not over.isorthogonal(axis)}
        if now & _UNSEEN_BY_TYPES:
            return
        if then and all(each & REDUCING for each in then) and not now:
            names = " and ".join(sorted(set().union(*then) & REDUCING))
            message = f"was recorded with {names} over `{{axis}}`, but no longer reduces there"
        elif recorded in (R, I) and found in (V, P):
            message = f"returns {found!r} on `{{axis}}`, but was recorded to return {recorded!r}"
        else:
            return
        raise Conflict(
            Code.BAD_DECLARATION,
            "`{op}.forward` " + message,
            axis,
            help="restore its collective; if the change is meant, record the profile again",
        )


def _require_dim(name: str, axis: MeshAxis, wanted: int, found: int) -> None:
    if found != wanted:
        raise Conflict(
            Code.WRONG_SOURCE,
            f"`{{op}}` was recorded to take `{verbatim(name)}` as S({wanted}) on `{{axis}}`, "
            f"but is given {{0}}, which is S({found})",
            axis,
            [0],
            help="transpose it first; if the change is meant, record again",
        )


def _require_fit(
    name: str, axis: MeshAxis, wanted: AxisType, found: AxisType, takes_gradient: bool
) -> None:
    is_equal = found in (R, I)
    if wanted is P and is_equal:
        raise summed_twice(found, axis)
    # R passes for V, since the program may have taken its own part by a Python number.
    fits = found is wanted or (found, wanted) in ((V, P), (R, V))
    if not (fits or (is_equal and not takes_gradient)):
        raise Conflict(
            Code.WRONG_SOURCE,
            f"`{{op}}` was recorded to take `{verbatim(name)}` as {wanted!r} on `{{axis}}`, "
            f"but is given {{0}}, which is {found!r}",
            axis,
            [0],
            help="a collective before it may be missing; if the change is meant, record again",
        )
