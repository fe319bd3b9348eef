"""Checking calls of `torch.distributed`, raw and functional."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from .._core.axis_types import I, R
from .._core.codes import Code
from .._core.errors import Conflict, diagnose
from .._core.locations import is_library
from .._core.mesh_axis import MeshAxis
from .._core.raw_rules import RawCall, raw_result, received
from .._core.tensor_type import EMPTY, UNKNOWN, Content, TensorType
from .._runtime import memory
from .._runtime.axes import axis_of_group
from .._runtime.naming import quoted_name
from .._runtime.scope import Phase, Scope
from .._runtime.tags import Origin, is_dtensor, origin_of, own_type
from .._runtime.tracing import Tracing, log_types
from .hidden_writes import note_hidden_write, note_unfinished
from .observers import Collective
from .pieces import Piece, cut_into_pieces, record_pieces, whole_type
from .planning import Plan
from .reporting import refuse
from .routes import handles, operator_name
from .session import session_of
from .values import is_verified, notify_watches, read, settled, stamp_result, tensors_in
from .writes import commit, written_type


class Row(NamedTuple):
    kind: str
    source: str = ""
    """The parameter that holds the input."""
    target: str = ""
    """The parameter that holds the output, unless the output is returned."""
    itemwise: bool = False
    """Whether it is one collective for each item of a list."""


_RAW = {
    "all_reduce": Row("all_reduce", "tensor", "tensor"),
    "all_reduce_coalesced": Row("all_reduce", "tensors", "tensors", True),
    "reduce": Row("reduce", "tensor", "tensor"),
    "broadcast": Row("broadcast", "tensor", "tensor"),
    "all_gather": Row("all_gather", "tensor", "tensor_list"),
    "all_gather_single": Row("all_gather", "input_tensor", "output_tensor"),
    "all_gather_into_tensor": Row("all_gather", "input_tensor", "output_tensor"),
    "all_gather_coalesced": Row("all_gather", "input_tensor_list", "output_tensor_lists"),
    "gather": Row("gather", "tensor", "gather_list"),
    "scatter": Row("scatter", "scatter_list", "tensor"),
    "reduce_scatter": Row("reduce_scatter", "input_list", "output"),
    "reduce_scatter_single": Row("reduce_scatter", "input", "output"),
    "reduce_scatter_tensor": Row("reduce_scatter", "input", "output"),
    "all_to_all": Row("all_to_all", "input_tensor_list", "output_tensor_list"),
    "all_to_all_single": Row("all_to_all", "input", "output"),
    **dict.fromkeys(("send", "isend"), Row("send", "tensor")),
    **dict.fromkeys(("recv", "irecv"), Row("recv", "", "tensor")),
}
_FUNCTIONAL = {
    "all_reduce": Row("all_reduce", "input"),
    "all_reduce_": Row("all_reduce", "input", "input"),
    "all_reduce_coalesced": Row("all_reduce", "inputs", "", True),
    "all_reduce_coalesced_": Row("all_reduce", "inputs", "inputs", True),
    "broadcast": Row("broadcast", "input"),
    "broadcast_": Row("broadcast", "input", "input"),
    "all_gather_into_tensor": Row("all_gather", "input"),
    "all_gather_into_tensor_out": Row("all_gather", "input", "out"),
    "all_gather_into_tensor_coalesced": Row("all_gather", "inputs", "", True),
    "reduce_scatter_tensor": Row("reduce_scatter", "input"),
    "reduce_scatter_tensor_out": Row("reduce_scatter", "input", "out"),
    "reduce_scatter_tensor_coalesced": Row("reduce_scatter", "inputs", "", True),
    "all_to_all_single": Row("all_to_all", "input"),
    "isend": Row("send", "tensor"),
    "irecv": Row("recv", "", "tensor"),
}
# The modules through which a program's own collectives pass.
_FRONTS = tuple(
    f"torch.distributed.{name}"
    for name in ("distributed_c10d", "c10d_logger", "_functional_collectives", "nn.functional")
)
ROWS: dict[Any, Row] = {
    **{getattr(c10d, name): row for name, row in _RAW.items() if hasattr(c10d, name)},
    **{f"_c10d_functional::{name}": row for name, row in _FUNCTIONAL.items()},
    **{f"_c10d_functional_autograd::{name}": row for name, row in _FUNCTIONAL.items()},
}
on_issue: list[Callable[[Any], None]] = []
"""Integrations' listeners, which are given the group of each collective."""


@functools.cache
def _parameters(func: Any) -> tuple[str, ...]:
    if operator_name(func) is None:
        return tuple(inspect.signature(func).parameters)
    return tuple(argument.name for argument in getattr(func, "default", func)._schema.arguments)


class Issued(NamedTuple):
    """A call, with its arguments sorted out."""

    name: str
    row: Row
    arguments: dict[str, Any]
    group: Any
    sources: list[Tensor]
    targets: list[Tensor]


def _parse(func: Any, args: Any, kwargs: dict[str, Any]) -> Issued | None:
    """None for a call that does nothing, or that PyTorch is about to refuse."""
    row = ROWS.get(func) or ROWS[operator_name(func)]
    arguments = dict(zip(_parameters(func), args, strict=False)) | kwargs
    group = arguments.get("group_name", arguments.get("group"))
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
    group = c10d.GroupMember.WORLD if group is None else group
    sources, targets = (tensors_in(arguments.get(name)) for name in (row.source, row.target))
    if not isinstance(group, dist.ProcessGroup) or any(map(is_dtensor, (*sources, *targets))):
        return None
    name = (operator_name(func) or func.__name__).rpartition(":")[2]
    return Issued(name, row, arguments, group, sources, targets)


def _issue(scope: Scope, call: Issued, func: Any, args: Any, kwargs: Any, checked: bool) -> Any:
    session = session_of(scope)
    for listener in on_issue:
        listener(call.group)
    if not session.observers:
        return func(*args, **kwargs)
    event = Collective(
        call.row.kind, call.group, call.sources, call.targets, call.arguments, checked
    )
    session.notify(scope, "before_collective", event)
    result = func(*args, **kwargs)
    event = event._replace(outputs=call.targets or tensors_in(result))
    session.notify(scope, "after_collective", event, result)
    return result


@handles(*ROWS, paused=True)
def _unchecked(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = _parse(func, args, kwargs)
    if call is None:
        return func(*args, **kwargs)
    result = _issue(scope, call, func, args, kwargs, checked=False)
    for target in call.targets:
        # It goes on reporting its type, but that is no longer relied on.
        typ = memory.type_of(target)
        if (
            typ is not None
            and not memory.is_parameter(target)
            and not memory.parameter_types(target)
        ):
            memory.record_write(target, typ.replace(content=Content.OPAQUE))
    return result


@handles(*ROWS)
def _checked(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = _parse(func, args, kwargs)
    if call is None:
        return func(*args, **kwargs)
    axis, row = axis_of_group(call.group), call.row
    batches = [([x], call.targets[at : at + 1]) for at, x in enumerate(call.sources)]
    batches = batches if row.itemwise else [(call.sources, call.targets)]
    checks = [_Check(scope, call, axis, sources, targets) for sources, targets in batches]
    result = _issue(scope, call, func, args, kwargs, checked=True)
    returned = [] if row.target or row.kind == "send" else tensors_in(result)
    for at, check in enumerate(checks):
        check.finish(returned[at : at + 1])
    is_async = call.arguments.get("async_op") or call.name == "irecv"
    if is_async and isinstance(result, dist.Work) and scope.phase is not Phase.FORWARD:
        note_unfinished(result, call.targets, call.name, scope)
    return result


class _Check:
    """One collective: its types are decided before it is issued, and recorded after."""

    def __init__(
        self,
        scope: Scope,
        call: Issued,
        axis: MeshAxis,
        sources: list[Tensor],
        targets: list[Tensor],
    ) -> None:
        self.scope, self.call, self.axis = scope, call, axis
        self.sources, self.targets = sources, targets
        self.pieces: list[tuple[Piece, TensorType | None]] = []
        self.before: TensorType | None = None
        self.after = UNKNOWN
        self.writes: list[TensorType | None] = []
        if call.row.kind == "send":
            return
        in_place = len(sources) == 1 and len(targets) == 1 and sources[0] is targets[0]
        if in_place and (pieces := cut_into_pieces(sources, sources[0])):
            for piece in pieces:
                self.before = piece.types[0]
                is_padding = self.before is not None and self.before.is_zero
                typ = None if is_padding else self._result(self.before)
                self.pieces.append((piece, typ and self._written(targets[0], typ, piece)))
            return
        if sources:
            types = [settled(x, whole_type(scope, call.name, x)) for x in sources]
            self.before = types[0] if len(set(types)) == 1 else memory.join(types)[0]
            self.after = self._result(self.before)
        self.writes = [self._written(target, self._for_buffer(target)) for target in targets]

    def _result(self, typ: TensorType | None) -> TensorType:
        scope, call = self.scope, self.call
        reduction = str(call.arguments.get("reduce_op") or _reduction(call.arguments.get("op")))
        is_differentiable = not call.row.target and torch.is_grad_enabled()
        described = RawCall(
            call.row.kind,
            self.axis,
            reduction.lower(),
            is_differentiable and self.sources[0].requires_grad,
        )
        typ = typ or EMPTY
        strict = scope.strict and not scope.follows
        typ = typ if scope.strict else typ.certain()
        typ = typ.replace(open=True) if scope.follows else typ
        try:
            try:
                return raw_result(typ, described, scope.mesh, strict=strict)
            except Conflict as conflict:
                if conflict.code is not Code.MISSING_TYPE or not _is_pytorchs_own():
                    raise
                return raw_result(typ, described, scope.mesh, strict=False)
        except Conflict as conflict:
            refuse(scope, conflict, call.name, self.sources)
            return UNKNOWN

    def _for_buffer(self, buffer: Tensor) -> TensorType:
        annotated = read(buffer)
        if not self.sources:
            return received(annotated, self.axis, self.scope.mesh, self._peer_offsets())
        after, source = self.after, self.sources[0]
        spec = after.spec if buffer.ndim == source.ndim else None
        after = after.replace(spec=spec)
        if annotated is None or annotated.content is not Content.DATA:
            return after
        # A buffer that was declared I, or with a sharding, says what the table leaves open.
        declared = {a: I for a, k in annotated.axes.items() if k is I and after.axes.get(a) is R}
        after = after.with_axes(declared) if declared else after
        has_own_spec = annotated.spec is not None and buffer is not source
        return after.replace(spec=annotated.spec) if has_own_spec else after

    def _peer_offsets(self) -> tuple[int, int] | None:
        """This rank and its peer in a point-to-point call, counted from the group's first rank."""
        arguments, group = self.call.arguments, self.call.group
        peer = arguments.get("src")
        if self.call.row.kind != "recv" or (peer is None and arguments.get("group_src") is None):
            return None
        peer = dist.get_global_rank(group, arguments["group_src"]) if peer is None else peer
        first = dist.get_global_rank(group, 0)
        return dist.get_rank() - first, peer - first

    def _written(self, target: Tensor, typ: TensorType, piece: Piece | None = None) -> Any:
        is_parameter = memory.is_parameter(target)
        before = own_type(target) if is_parameter else None
        if is_parameter and before is None:
            return None
        try:
            region = piece and piece.region_in(target)
            return written_type(self.scope, target, before, typ, replaces=True, region=region)
        except Conflict as conflict:
            refuse(self.scope, conflict, self.call.name, [target])
            return None

    def finish(self, returned: Sequence[Tensor]) -> None:
        scope, name, axis = self.scope, self.call.name, self.axis
        summed = self.call.row.kind in ("all_reduce", "reduce", "reduce_scatter")
        origin = Origin("reduced" if summed else name, None, axis)
        if self.pieces:
            record_pieces(self.targets[0], self.pieces)
        for target, typ in zip(self.targets, self.writes, strict=False):
            if typ is not None and not memory.is_parameter(target):
                memory.record_write(target, typ, origin)
            else:
                commit(target, typ)
        for output in returned:
            stamp_result(output, self.after, origin)
        if returned and memory.tracked:
            notify_watches(self.sources, returned)
        if scope.phase is Phase.PROGRAM and axis.size() > 1:
            self._note_autograd()
        if self.sources and self.call.row.kind != "send":
            verified = is_verified(scope, self.before or UNKNOWN)
            gap = None if self.before or _is_pytorchs_own() else "a collective's input has no type"
            session_of(scope).count(scope, Plan((self.before or UNKNOWN,), None, gap, verified))
        if Tracing.enabled:
            log_types(name, [self.before], own_type(returned[0]) if returned else None)

    def _note_autograd(self) -> None:
        for target in self.targets:
            if target.requires_grad and not target.is_leaf:
                note_hidden_write(target, self.call.name, self.axis)
        row = self.call.row
        cut = [x for x in self.sources if x.requires_grad]
        if cut and row.target not in ("", row.source) and torch.is_grad_enabled():
            warning = diagnose(
                Code.GRADIENT_CUT,
                f"`{self.call.name}` takes {quoted_name(cut[0], 'a tensor')}, which requires grad, "
                "but no gradient will flow back through it",
                help="use the differentiable form, such as spmd.all_gather; "
                "if no gradient is wanted, pass x.detach()",
                axis=self.axis,
            )
            session_of(self.scope).warn(warning)


def _reduction(op: Any) -> str:
    kind = getattr(op, "op", op)
    return "sum" if kind is None else str(getattr(kind, "name", kind))


def _is_pytorchs_own() -> bool:
    """Whether PyTorch issues this collective for itself, as the object collectives do."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame) and frame.f_code.co_name != "_call_impl":
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if "object" in name or (module.startswith("torch.distributed") and module not in _FRONTS):
            return True
        frame = frame.f_back
    return False


@handles("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def _hand_on(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result, typ = func(*args, **kwargs), read(args[0])
    if typ is not None and result is not args[0]:
        stamp_result(result, typ, origin_of(args[0]))
    return result
