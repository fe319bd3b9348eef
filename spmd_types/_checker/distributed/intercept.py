"""The ways to call a collective of `torch.distributed`, and how to read their arguments."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.overrides import handle_torch_function

from ..._runtime.tags import is_dtensor
from ..._torch.arguments import tensors_in
from ..._torch.frames import frame_at
from ..._torch.patching import while_checking
from ..mode import mode_is_live
from ..routes import operator_name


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
    "batch_p2p_ops": Row("recv", "", "tensors"),
}
_OPERATORS = {
    "allreduce_": Row("all_reduce", "tensors", "tensors", True),
    "allreduce_coalesced_": Row("all_reduce", "tensors", "tensors", True),
    "reduce_": Row("reduce", "tensors", "tensors", True),
    "broadcast_": Row("broadcast", "tensors", "tensors", True),
    "allgather_": Row("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": Row("all_gather", "input_tensor", "output_tensor"),
    "allgather_coalesced_": Row("all_gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": Row("all_gather", "inputs", "outputs", True),
    "gather_": Row("gather", "input_tensors", "output_tensors"),
    "scatter_": Row("scatter", "input_tensors", "output_tensors"),
    "reduce_scatter_": Row("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": Row("reduce_scatter", "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": Row("reduce_scatter", "inputs", "outputs", True),
    "alltoall_": Row("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": Row("all_to_all", "input", "output"),
    "send": Row("send", "tensors"),
    **dict.fromkeys(("recv_", "recv_any_source_"), Row("recv", "", "tensors")),
}
ROWS: dict[Any, Row] = {
    **{getattr(c10d, name): row for name, row in _RAW.items() if hasattr(c10d, name)},
    **{f"_c10d_functional::{name}": row for name, row in _FUNCTIONAL.items()},
    **{f"_c10d_functional_autograd::{name}": row for name, row in _FUNCTIONAL.items()},
    **{f"c10d::{name}": row for name, row in _OPERATORS.items()},
}
_REDUCE_OPS = (dist.ReduceOp, dist.ReduceOp.RedOpType)
_builtins: dict[Any, tuple[str, ...]] = {}
"""The parameters of the functions that stand for PyTorch's builtins."""


def _expose(owner: Any, name: str, row: Row, parameters: str) -> None:
    """Send a builtin to the mode. In torch 2.11, most collectives reach it in no other way."""
    originals: list[Any] = []

    def builtin(*args: Any, **kwargs: Any) -> Any:
        # What a coalescing block issues was seen when it was queued.
        if mode_is_live() and frame_at(1).f_code.co_name != "_coalescing_manager":
            return handle_torch_function(builtin, (), *args, **kwargs)
        return originals[-1](*args, **kwargs)

    def stand_in(original: Any) -> Any:
        originals[:] = [original]
        return builtin

    if hasattr(owner, name):
        builtin.__name__ = builtin.__qualname__ = name
        ROWS[builtin], _builtins[builtin] = row, ("process_group", *parameters.split())
        while_checking.replace(owner, name, stand_in)


for _names, _kind in {
    "allreduce allreduce_coalesced": "all_reduce",
    "reduce": "reduce",
    "broadcast": "broadcast",
}.items():
    for _name in _names.split():
        _expose(dist.ProcessGroup, _name, Row(_kind, "input", "input", True), "input")
for _names, _kind in {
    "allgather _allgather_base all_gather_single allgather_coalesced": "all_gather",
    "allgather_into_tensor_coalesced all_gather_single_coalesced": "all_gather",
    "reduce_scatter _reduce_scatter_base reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced": "reduce_scatter",
    "alltoall alltoall_base all_to_all_single": "all_to_all",
    "gather": "gather",
    "scatter": "scatter",
}.items():
    for _name in _names.split():
        _itemwise = _name.endswith(("tensor_coalesced", "single_coalesced"))
        _expose(dist.ProcessGroup, _name, Row(_kind, "input", "output", _itemwise), "output input")
_expose(dist.ProcessGroup, "send", Row("send", "input"), "input")
_expose(dist.ProcessGroup, "recv", Row("recv", "", "output"), "output group_src")
_expose(dist.ProcessGroup, "recv_anysource", Row("recv", "", "output"), "output")
_expose(dist, "_broadcast_coalesced", Row("broadcast", "input", "input", True), "input")


@functools.cache
def _parameters(func: Any) -> tuple[str, ...]:
    if operator_name(func) is None:
        return _builtins.get(func) or tuple(inspect.signature(func).parameters)
    return tuple(argument.name for argument in getattr(func, "default", func)._schema.arguments)


def reduction_of(arguments: dict[str, Any]) -> str:
    op: Any = arguments.get("reduce_op", arguments.get("op"))
    if isinstance(op, torch.ScriptObject):
        op = dist.ReduceOp.RedOpType(op.op())  # type: ignore[attr-defined]
    kind = getattr(op, "op", op)
    return "sum" if kind is None else str(getattr(kind, "name", kind)).lower()


class Issued(NamedTuple):
    """A call, with its arguments sorted out."""

    name: str
    row: Row
    arguments: dict[str, Any]
    group: Any
    sources: list[Tensor]
    targets: list[Tensor]

    @property
    def reduction(self) -> str:
        """Such as `sum`."""
        return reduction_of(self.arguments)

    @property
    def is_coalesced(self) -> bool:
        """Whether the handle to wait on will be that of an enclosing block."""
        return self.group in c10d._world.pg_coalesce_state

    @property
    def peer_offsets(self) -> tuple[int, int] | None:
        """This rank and the one that sends to it, counted from the group's first rank."""
        peer, in_group = self.arguments.get("src"), self.arguments.get("group_src")
        if self.row.kind != "recv" or (peer is None and in_group is None):
            return None
        peer = dist.get_global_rank(self.group, in_group) if peer is None else peer  # type: ignore[arg-type]
        first = dist.get_global_rank(self.group, 0)
        return dist.get_rank() - first, peer - first


def parse(func: Any, args: Any, kwargs: dict[str, Any]) -> Issued | None:
    """None for a call that does nothing, or that PyTorch is about to refuse."""
    operator = operator_name(func)
    row = ROWS.get(func) or ROWS[operator]
    arguments = dict(zip(_parameters(func), args, strict=False)) | kwargs
    if func in _builtins:
        _name_arguments(arguments, (*args, *kwargs.values()))
    elif operator and row.kind == "recv":
        arguments["group_src"] = arguments.pop("src", None)
    group = arguments.get("group_name", arguments.get("process_group", arguments.get("group")))
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)  # type: ignore[arg-type, attr-defined]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    group = c10d.GroupMember.WORLD if group is None else group
    sources, targets = (tensors_in(arguments.get(name)) for name in (row.source, row.target))
    if "op_list" in arguments:
        targets = [x for x, op in zip(targets, arguments["op_list"], strict=False) if op == "irecv"]
    if not isinstance(group, dist.ProcessGroup) or any(map(is_dtensor, (*sources, *targets))):
        return None
    name = (operator or func.__name__).rpartition(":")[2]
    return Issued(name, row, arguments, group, sources, targets)


def _name_arguments(arguments: dict[str, Any], values: tuple[Any, ...]) -> None:
    """The builtins have overloads, which differ in the names and places of their parameters."""
    for name, value in list(arguments.items()):
        if name.startswith(("input", "output", "tensor")):
            arguments.setdefault("output" if name.startswith("output") else "input", value)
    arguments.setdefault("output", arguments.get("input"))
    for value in values:
        if isinstance(op := getattr(value, "reduceOp", value), _REDUCE_OPS):
            arguments["op"] = op
