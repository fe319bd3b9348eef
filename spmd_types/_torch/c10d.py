"""Reading a call of `torch.distributed` by its row in `_core/distributed_calls.py`."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.distributed import distributed_c10d

from .._core.distributed_calls import (
    POINT_TO_POINT,
    REDUCING,
    ROOTED,
    SPELLINGS,
    Api,
    DistributedCall,
    Kind,
    Spelling,
    spellings_in,
)
from .arguments import tensors_in

FUNCTIONS: Final[dict[Any, Spelling]] = {
    getattr(distributed_c10d, each.name): each
    for each in spellings_in(Api.PYTHON)
    if hasattr(distributed_c10d, each.name)
}
"""What is not an operator. Whoever stands in for a builtin adds the stand-in."""

_REDUCE_OPS: Final = (dist.ReduceOp, dist.ReduceOp.RedOpType)
_REDUCTION_NAMES: Final = {
    kind.value: name.lower() for name, kind in dist.ReduceOp.RedOpType.__members__.items()
}
_BUILTIN_KEYWORDS: Final = {
    **dict.fromkeys(("root", "src", "srcRank", "dstRank"), "rank"),
    "process_group": "group",
    "input_split_sizes": "input_splits",
    "output_split_sizes": "output_splits",
}


class Reduction(NamedTuple):
    name: str
    """Such as `sum`, `avg`, `max` or `premul_sum`."""
    factor: float | Tensor | None = None
    """What `premul_sum` multiplies by. An operator's is known only under `call_unboxed`."""


class ParsedCall(NamedTuple):
    """One call, whatever its spelling. Ranks are counted within the group."""

    spelling: Spelling
    row: DistributedCall
    kind: Kind
    group: dist.ProcessGroup
    inputs: list[Tensor]
    outputs: list[Tensor]
    """The tensors that it writes to. There are none if it `returns_output`."""
    arguments: dict[str, Any]
    """By role."""

    @property
    def name(self) -> str:
        return self.spelling.name

    @property
    def itemwise(self) -> bool:
        return self.spelling.row.itemwise

    @property
    def in_place(self) -> bool:
        return "inout" in self.spelling.roles

    @property
    def fills_buffer(self) -> bool:
        """Whether the output has a parameter of its own, though some ranks may leave it out."""
        return "output" in self.spelling.roles

    @property
    def returns_output(self) -> bool:
        return not (self.in_place or self.fills_buffer or self.kind in (Kind.SEND, Kind.BARRIER))

    @property
    def reduction(self) -> Reduction | None:
        return reduction_of(self.arguments) if self.kind in REDUCING else None

    @property
    def root(self) -> int | None:
        return self._rank(default=0) if self.kind in ROOTED else None

    @property
    def peer(self) -> int | None:
        """Also None for a recv from any rank, and for a batch."""
        is_one_transfer = self.kind in POINT_TO_POINT and not self.row.coalesced
        return self._rank(default=None) if is_one_transfer else None

    @property
    def tag(self) -> int | None:
        """What pairs a send with a receive, besides their order. NCCL ignores the one given."""
        if self.kind not in POINT_TO_POINT or self.row.coalesced:
            return None
        tag: int = self.arguments.get("tag", 0)
        return 0 if tag and backends_of(self.group).get(self.device_type) == "nccl" else tag

    @property
    def device_type(self) -> str:
        """It picks the backend, in a group such as "cpu:gloo,cuda:nccl"."""
        tensors = self.inputs or self.outputs
        return device_type_of(tensors[0]) if tensors else ""

    @property
    def has_choice_of_backend(self) -> bool:
        return len(set(backends_of(self.group).values())) > 1

    @property
    def input_splits(self) -> list[int]:
        """How many rows an all-to-all sends to each rank. Empty if all get as many."""
        return list(self.arguments.get("input_splits") or ())

    @property
    def output_splits(self) -> list[int]:
        return list(self.arguments.get("output_splits") or ())

    @property
    def dims(self) -> tuple[int, int] | None:
        """The dim that an all-to-all joins and the one that it cuts, if it is told them."""
        given = self.arguments
        return (given["gather_dim"], given["shard_dim"]) if "gather_dim" in given else None

    @property
    def transfers(self) -> list[ParsedCall]:
        """The sends and receives of a batch."""
        calls = []
        lists = (self.arguments.get(role, ()) for role in ("directions", "output", "rank", "tag"))
        for name, x, rank, tag in (
            zip(*lists, strict=True) if "directions" in self.arguments else ()
        ):
            spelling = SPELLINGS[self.spelling.api.value + name]
            tensors = ([x], []) if spelling.row.kind is Kind.SEND else ([], [x])
            roles, row = {"rank": rank, "tag": tag}, spelling.row
            calls.append(ParsedCall(spelling, row, row.kind, self.group, *tensors, roles))
        return calls

    @property
    def is_queued(self) -> bool:
        """Whether it is in a coalescing block, whose handle will be the one to wait on."""
        return self.group in distributed_c10d._world.pg_coalesce_state

    def _rank(self, default: int | None) -> int | None:
        rank: int | None = self.arguments.get("rank")
        if rank is not None or "global_rank" not in self.spelling.roles:
            return default if rank is None else rank
        rank = self.arguments.get("global_rank")
        rank = default if rank is None else rank
        return None if rank is None else dist.get_group_rank(self.group, rank)


def backends_of(group: dist.ProcessGroup) -> Mapping[str, str]:
    """The name of its backend for each type of device."""
    return backends_in(distributed_c10d._world.pg_backend_config.get(group, ""))


@functools.cache
def backends_in(config: str) -> Mapping[str, str]:
    return dict(pair.strip().partition(":")[::2] for pair in config.split(","))


def device_type_of(tensor: Tensor) -> str:
    """A function, so that the stand-in for a GPU can give its own answer."""
    return tensor.device.type


def spelling_of(func: Any) -> Spelling | None:
    """For a function of `torch.distributed`, or one of `torch.ops`. None if it has no row."""
    if isinstance(func, (OpOverload, OpOverloadPacket)):
        packet: Any = func.overloadpacket if isinstance(func, OpOverload) else func
        return SPELLINGS.get(packet._qualified_op_name)
    return FUNCTIONS.get(func)


def parse_call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ParsedCall | None:
    """None if `func` has no row, or if there is no group for this rank to make the call on."""
    spelling = spelling_of(func)
    if spelling is None:
        return None
    arguments = dict(zip(spelling.roles, args, strict=False))
    if spelling.api in (Api.METHOD, Api.BUILTIN):
        arguments |= _builtin_arguments(spelling, args, kwargs)
    elif kwargs:
        roles = _roles_by_keyword(func, spelling.roles)
        arguments |= {roles[name]: value for name, value in kwargs.items() if name in roles}
    group = _process_group(arguments.get("group"))
    if not isinstance(group, dist.ProcessGroup):
        return None
    if "inout" in arguments:
        inputs = outputs = tensors_in(arguments["inout"])
    else:
        inputs, outputs = tensors_in(arguments.get("input")), tensors_in(arguments.get("output"))
    if "directions" in arguments:
        outputs = [
            x for x, way in zip(outputs, arguments["directions"], strict=False) if way == "irecv"
        ]
    return ParsedCall(spelling, spelling.row, spelling.row.kind, group, inputs, outputs, arguments)


@functools.cache
def _roles_by_keyword(func: Any, roles: tuple[str, ...]) -> dict[str, str]:
    if func in FUNCTIONS:
        names = list(inspect.signature(func).parameters)
    else:
        names = [argument.name for argument in getattr(func, "default", func)._schema.arguments]
    return dict(zip(names, roles, strict=False))


def _builtin_arguments(
    spelling: Spelling, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The builtins have overloads, which differ in their keywords and may take options."""
    found = {}
    for name, value in kwargs.items():
        if name.startswith("tensor"):
            found[spelling.roles[1]] = value
        else:  # Such as `input_tensors`.
            found[_BUILTIN_KEYWORDS.get(name) or name.partition("_")[0]] = value
    for value in (*args, *kwargs.values()):
        if isinstance(op := getattr(value, "reduceOp", value), _REDUCE_OPS):
            found["op"] = op
        if hasattr(value, "rootRank"):
            found["rank"] = value.rootRank
    return found


def _process_group(given: Any) -> Any:
    if isinstance(given, str):
        return distributed_c10d._resolve_process_group(given)  # type: ignore[arg-type, attr-defined]
    if isinstance(given, torch.ScriptObject):
        return dist.ProcessGroup.unbox(given)
    return dist.GroupMember.WORLD if given is None else given


class _Unboxed(threading.local):
    op: Any = None


_unboxed: Final = _Unboxed()


def call_unboxed(method: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a process group's method, and keep its `ReduceOp` at hand for dispatch modes.

    They are given a boxed copy, from which PyTorch has no way to read a factor.
    """
    outer, _unboxed.op = _unboxed.op, None
    for value in (*args, *kwargs.values()):
        if isinstance(op := getattr(value, "reduceOp", value), _REDUCE_OPS):
            _unboxed.op = op
    try:
        return method(*args, **kwargs)
    finally:
        _unboxed.op = outer


def reduction_of(arguments: Mapping[str, Any]) -> Reduction:
    """From the arguments of a call that reduces, by role."""
    op: Any = arguments.get("op")
    if isinstance(op, torch.ScriptObject):
        name, op = _REDUCTION_NAMES[op.op()], _unboxed.op  # type: ignore[attr-defined]
    elif isinstance(kind := getattr(op, "op", op), dist.ReduceOp.RedOpType):
        name = _REDUCTION_NAMES[kind.value]
    else:
        name = "sum" if kind is None else str(kind).lower()
    has_factor = name == "premul_sum" and isinstance(op, dist.ReduceOp)
    return Reduction(name, op.__getstate__()[1] if has_factor else None)


def layout_text(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
