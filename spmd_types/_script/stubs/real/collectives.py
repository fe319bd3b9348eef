"""NCCL's collectives, made of a few of gloo's.

They are the CPU kernels of the `c10d` ops, so dispatch modes and the audit see the script's own
call, once. Gloo is only given flat tensors of our own: bytes to move, and numbers to reduce.
"""

from __future__ import annotations

import collections
import functools
import queue
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor

from ...._core.distributed_calls import POINT_TO_POINT, Api, Kind, spellings_in
from ...._torch.c10d import ParsedCall, Reduction, parse_call
from ...._torch.private import DisableDispatch, DisableTorchFunction
from .groups import stands_for_nccl
from .works import Task, start_collective, start_transfer

_Body = Callable[[], object]

_CPU: Final = torch.device("cpu")
_SUMS: Final = ("sum", "avg", "premul_sum")
_libraries: Final[list[torch.library.Library]] = []
_to_self: Final[collections.Counter[Any]] = collections.Counter()
_letterboxes: Final[dict[Any, queue.SimpleQueue[Tensor]]] = {}


def install() -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)  # Its kernels last as long as it does.
    for name in (each.name for each in spellings_in(Api.C10D)):
        if hasattr(torch.ops.c10d, name) and name not in ("monitored_barrier_", "recv_any_source_"):
            op = getattr(torch.ops.c10d, name).default
            kernel = functools.partial(_kernel, op, torch.library.get_kernel(op, "CPU"))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns of each kernel that is replaced.
                library.impl(name, kernel, "CPU", with_keyset=True)


def _kernel(op: Any, gloo_kernel: Any, keys: Any, *args: Any) -> Any:
    with DisableTorchFunction(), DisableDispatch():
        call = parse_call(op, args, {})
        if call is None or not stands_for_nccl(call.group):
            return gloo_kernel.call_boxed(keys, *args)
        # Through `data`, a write leaves the tensor's version as it is.
        inputs, outputs = ([x.data for x in each] for each in (call.inputs, call.outputs))
        plan = _PLANS[call.kind]
        body = plan(call._replace(inputs=inputs, outputs=outputs), call.group._get_backend(_CPU))
        task = Task(body, call.outputs or call.inputs)
    if call.kind in POINT_TO_POINT:
        start_transfer(call.group, task)
    else:
        start_collective(call.group, task, call.arguments.get("async_op", True))
    return (args[0], task.work.boxed()) if len(op._schema.returns) == 2 else task.work.boxed()


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of their elements, in order."""
    whole = torch.empty(sum(x.numel() for x in tensors), dtype=tensors[0].dtype)
    for part, x in zip(whole.split([x.numel() for x in tensors]), tensors, strict=True):
        part.view(x.shape).copy_(x)
    return whole


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    parts = [_flat([x]).view(torch.uint8) for x in tensors]
    return parts[0] if len(parts) == 1 else torch.cat([*parts, _room(())])


def _room(tensors: Sequence[Tensor]) -> Tensor:
    return torch.empty(_size(tensors), dtype=torch.uint8)


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _unpack(data: Tensor, tensors: Sequence[Tensor]) -> None:
    for part, x in zip(data.split([x.nbytes for x in tensors]), tensors, strict=True):
        if x.numel():
            aligned = part.clone() if part.storage_offset() % x.itemsize else part
            x.copy_(aligned.view(x.dtype).view(x.shape))


def _exchange(gloo: Any, sent: Sequence[Sequence[Tensor]], got: Sequence[Sequence[Tensor]]) -> None:
    """Send `sent[r]` to each rank r, and fill `got[r]` from it."""
    targets = [x for each in got for x in each]
    data, room = _packed([x for each in sent for x in each]), _room(targets)
    gloo.alltoall_base(room, data, [*map(_size, got)], [*map(_size, sent)]).wait()
    if targets:
        _unpack(room, targets)


def _reduced(gloo: Any, tensors: Sequence[Tensor], reduction: Reduction) -> Tensor:
    """The flat result, in a dtype that gloo reduces well."""
    values, name = _flat(tensors), reduction.name
    if values.dtype is torch.bool:
        values, name = values.to(torch.uint8), "max" if name == "sum" else name
    elif values.is_floating_point() and values.itemsize < 4:
        values = values.float()
    if name == "premul_sum":
        values.mul_(reduction.factor)  # type: ignore[arg-type]
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, "SUM" if name in _SUMS else name.upper())
    gloo.allreduce([values], options).wait()
    if name == "avg":
        values.div_(gloo.size(), rounding_mode=None if values.is_floating_point() else "trunc")
    return values


def _reduction(call: ParsedCall) -> Reduction:
    reduction = call.reduction
    assert reduction is not None
    if reduction.name == "premul_sum" and reduction.factor is None:
        raise NotImplementedError("the factor of this PREMUL_SUM cannot be read on the CPU")
    if isinstance(reduction.factor, Tensor):
        return reduction._replace(factor=reduction.factor.item())
    return reduction


def _all_reduce(call: ParsedCall, gloo: Any) -> _Body:
    """Also `reduce`, which leaves the tensors of all but the root alone."""
    reduction = _reduction(call)

    def body() -> None:
        for x in call.inputs:
            result = _reduced(gloo, [x], reduction)
            if call.root in (None, gloo.rank()):
                x.copy_(result.view(x.shape))

    return body


def _reduce_scatter(call: ParsedCall, gloo: Any) -> _Body:
    reduction, rank = _reduction(call), gloo.rank()
    if call.row.listed:
        _require_one_each(call, call.inputs)
        _require_same_size(call, call.inputs[rank], call.outputs[0])
        items = [(call.inputs, call.outputs[0], sum(x.numel() for x in call.inputs[:rank]))]
    else:
        pairs = list(zip(call.inputs, call.outputs, strict=True))
        for whole, part in pairs:
            _require_same_size(call, whole, part, gloo.size())
        items = [([whole], part, rank * part.numel()) for whole, part in pairs]

    def body() -> None:
        for sources, part, start in items:
            part.copy_(_reduced(gloo, sources, reduction)[start:][: part.numel()].view(part.shape))

    return body


def _broadcast(call: ParsedCall, gloo: Any) -> _Body:
    options = dist.BroadcastOptions()
    options.rootRank = call.root or 0

    def body() -> None:
        is_root = gloo.rank() == call.root
        data = _packed(call.inputs) if is_root else _room(call.inputs)
        gloo.broadcast([data], options).wait()
        if not is_root:
            _unpack(data, call.outputs)

    return body


def _all_gather(call: ParsedCall, gloo: Any) -> _Body:
    size, count = gloo.size(), len(call.inputs)
    if call.row.listed:
        _require_one_each(call, call.outputs[::count])
        got = [call.outputs[rank * count :][:count] for rank in range(size)]
        for own, place in zip(call.inputs, got[gloo.rank()], strict=True):
            _require_same_size(call, place, own)
        return lambda: _exchange(gloo, [call.inputs] * size, got)
    pairs = list(zip(call.outputs, call.inputs, strict=True))
    for whole, part in pairs:
        _require_same_size(call, whole, part, size)

    def body() -> None:
        for whole, part in pairs:
            room = _room([whole])
            gloo.allgather([list(room.view(size, part.nbytes))], [_packed([part])]).wait()
            _unpack(room, [whole])

    return body


def _gather(call: ParsedCall, gloo: Any) -> _Body:
    ranks = range(gloo.size())
    sent = [call.inputs if rank == call.root else [] for rank in ranks]
    if gloo.rank() != call.root:
        return lambda: _exchange(gloo, sent, [[] for _ in ranks])
    if call.row.listed:
        _require_one_each(call, call.outputs)
        return lambda: _exchange(gloo, sent, [[x] for x in call.outputs])
    _require_same_size(call, call.outputs[0], call.inputs[0], len(ranks))

    def body() -> None:
        room = _room(call.outputs)
        _exchange(gloo, sent, [[part] for part in room.view(len(ranks), call.inputs[0].nbytes)])
        _unpack(room, call.outputs)

    return body


def _scatter(call: ParsedCall, gloo: Any) -> _Body:
    ranks = range(gloo.size())
    got = [call.outputs if rank == call.root else [] for rank in ranks]
    if gloo.rank() != call.root:
        return lambda: _exchange(gloo, [[] for _ in ranks], got)
    _require_one_each(call, call.inputs)
    return lambda: _exchange(gloo, [[x] for x in call.inputs], got)


def _all_to_all(call: ParsedCall, gloo: Any) -> _Body:
    def rows(x: Tensor, splits: list[int]) -> Sequence[Tensor]:
        if not splits and len(x) % gloo.size():
            raise ValueError(f"all_to_all: {len(x)} rows do not divide among {gloo.size()} ranks")
        return x.split_with_sizes(splits or [len(x) // gloo.size()] * gloo.size())

    sent: Sequence[Tensor] = call.inputs
    got: Sequence[Tensor] = call.outputs
    if not call.row.listed:
        sent, got = rows(sent[0], call.input_splits), rows(got[0], call.output_splits)
    _require_one_each(call, sent)
    _require_one_each(call, got)
    _require_same_size(call, got[gloo.rank()], sent[gloo.rank()])
    return lambda: _exchange(gloo, [[x] for x in sent], [[x] for x in got])


def _barrier(call: ParsedCall, gloo: Any) -> _Body:
    return lambda: gloo.barrier(dist.BarrierOptions()).wait()


def _send(call: ParsedCall, gloo: Any) -> _Body:
    data = _packed(call.inputs)
    if call.peer == gloo.rank():
        _letterbox(call).put(data)
        return lambda: None
    return gloo.send([data], call.peer, call.tag).wait  # type: ignore[no-any-return]


def _recv(call: ParsedCall, gloo: Any) -> _Body:
    if call.peer == gloo.rank():
        letterbox = _letterbox(call)
        return lambda: _unpack(letterbox.get(), call.outputs)
    room = _room(call.outputs)
    work = gloo.recv([room], call.peer, call.tag)

    def body() -> None:
        work.wait()
        _unpack(room, call.outputs)

    return body


def _letterbox(call: ParsedCall) -> queue.SimpleQueue[Tensor]:
    """Gloo cannot send to the rank itself. The nth such send and the nth receive meet here."""
    _to_self[call.group, call.kind] += 1
    key = call.group, _to_self[call.group, call.kind]
    return _letterboxes.pop(key, None) or _letterboxes.setdefault(key, queue.SimpleQueue())


def _require_one_each(call: ParsedCall, tensors: Sequence[Tensor]) -> None:
    if len(tensors) != call.group.size():
        raise ValueError(f"{call.kind}: {len(tensors)} tensors for {call.group.size()} ranks")


def _require_same_size(call: ParsedCall, whole: Tensor, part: Tensor, times: int = 1) -> None:
    if whole.dtype != part.dtype:
        raise TypeError(f"{call.kind}: the tensors are of {whole.dtype} and of {part.dtype}")
    if whole.numel() != times * part.numel():
        raise ValueError(
            f"{call.kind}: a tensor of shape {list(whole.shape)} is not "
            f"{times} of shape {list(part.shape)}"
        )


_PLANS: Final[dict[Kind, Callable[[ParsedCall, Any], _Body]]] = {
    Kind.ALL_REDUCE: _all_reduce,
    Kind.REDUCE: _all_reduce,
    Kind.REDUCE_SCATTER: _reduce_scatter,
    Kind.BROADCAST: _broadcast,
    Kind.ALL_GATHER: _all_gather,
    Kind.GATHER: _gather,
    Kind.SCATTER: _scatter,
    Kind.ALL_TO_ALL: _all_to_all,
    Kind.BARRIER: _barrier,
    Kind.SEND: _send,
    Kind.RECV: _recv,
}
