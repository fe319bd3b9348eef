"""The other ranks, as a replayed one meets them.

Each collective is recorded. Its result is what it would be if all ranks held what this one does,
unless an earlier replay knows better: ranks that share a result must go on to act alike.
"""

from __future__ import annotations

import collections
import functools
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from .._compare.call_signatures import signature_of
from .._core.diagnostics.findings import UnverifiedKind
from .._core.diagnostics.locations import Site
from .._core.distributed_calls import POINT_TO_POINT, REPLICATING, Api, Kind, spellings_in
from .._core.mesh_axis import axis_name
from .._launch.failures import format_ranks
from .._runtime.scope import unverified
from .._torch.c10d import ParsedCall, parse_call
from .._torch.patching import for_good
from .._torch.private import work_from_future
from .dataless import forget_values, is_dataless
from .records import CallLog, LoggedCall

_MOST_SHARED_ELEMENTS: Final = 1 << 16
_MOST_SHARED_BYTES: Final = 64 << 20


class Network:
    def __init__(self, rank: int, known: Mapping[Any, Any]) -> None:
        self.call_logs: dict[Any, CallLog] = {}
        self.groups: list[Sequence[int]] = []
        self.learnt: dict[Any, bytes] = {}
        self.missed: list[int] = []
        self.on_call: Callable[[Any, int], None] = lambda key, number: None
        """Hears of each call: the key of its log, and its number there."""
        self._rank, self._known, self._room = rank, known, _MOST_SHARED_BYTES
        self._keys: dict[Any, Any] = {}
        self._repeats: collections.Counter[Any] = collections.Counter()
        self._locate = functools.cache(lambda code, offset: Site(code, offset).location())

    def install(self) -> None:
        @for_good.wrap(distributed_c10d, "_new_group_with_tag")
        def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
            group = original(*args, **kwargs)
            if isinstance(group, dist.ProcessGroup):
                self._key_of(group)
            return group

        stand_ins: dict[Kind, Callable[..., Any]] = {
            Kind.ALL_GATHER: self._all_gather_object,
            Kind.GATHER: self._gather_object,
            Kind.BROADCAST: self._broadcast_objects,
            Kind.SCATTER: self._scatter_objects,
            Kind.SEND: self._send_objects,
            Kind.RECV: self._recv_objects,
        }
        for each in spellings_in(Api.PYTHON):
            if each.row.objects:
                for_good.wrap(distributed_c10d, each.name, also=[dist])(stand_ins[each.row.kind])

    def _key_of(self, group: Any) -> Any:
        """The same on all of its ranks."""
        group = group or dist.group.WORLD
        if group not in self._keys:
            ranks = tuple(dist.get_process_group_ranks(group))
            self._repeats[ranks] += 1
            key = self._keys[group] = hash(ranks), self._repeats[ranks]
            self.call_logs[key] = CallLog(ranks, "")
            self.groups.append(ranks)
        return self._keys[group]

    def _between(self, group_key: Any, sender: int, receiver: int) -> Any:
        key = group_key, sender, receiver
        label = f"from rank {sender} to rank {receiver}"
        self.call_logs.setdefault(key, CallLog((sender, receiver), label, is_transfer=True))
        return key

    def _record(self, key: Any, signature: str, text: str) -> Any:
        """Returns what names this call on every rank."""
        log, site = self.call_logs[key], Site.here()
        if not log.label:  # An axis gets its name after its group is made.
            log.axis = axis_name(list(log.ranks))
            few = format_ranks(log.ranks) if len(log.ranks) <= 8 else f"{len(log.ranks)} ranks"
            log.label = f"over `{log.axis}`" if log.axis else f"over {few}"
        location = self._locate(site.code, site.offset) if site else None
        log.calls.append(LoggedCall(signature, text, location, bool(self.missed)))
        self.on_call(key, len(log.calls))
        return key, len(log.calls), signature

    def _share(self, call: Any, value: Any) -> None:
        if call not in self._known and self._room > 0:
            self.learnt[call] = pickle.dumps(value)
            self._room -= len(self.learnt[call])

    def _receive(self, call: Any, otherwise: Any) -> Any:
        return pickle.loads(self._known[call]) if call in self._known else otherwise

    def _await(self, call: Any, sender: int) -> None:
        if sender != self._rank and call not in self._known:
            unverified("what another rank would send here is not known", UnverifiedKind.STAND_IN)
            self.missed.append(sender)

    def communicate(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Stand for one of the ops of `torch.ops.c10d`."""
        call = parse_call(func, args, kwargs)
        if call is None:
            return func(*args, **kwargs)
        if call.row.moves_tensors and call.kind not in POINT_TO_POINT:
            _imitate(call)
        # A thread that saves a checkpoint keeps no step with the others.
        if threading.current_thread() is threading.main_thread():
            self._exchange(call)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(call.outputs)
        work = work_from_future(done).boxed()
        return (args[0], work) if _returns_tensors(func) else work

    def _exchange(self, parsed: ParsedCall) -> None:
        key, outputs, kind = self._key_of(parsed.group), parsed.outputs, parsed.kind
        ranks, sender = self.call_logs[key].ranks, None
        if parsed.peer is not None and kind is Kind.SEND:
            key, outputs = self._between(key, self._rank, ranks[parsed.peer]), parsed.inputs
        elif parsed.peer is not None:
            sender = ranks[parsed.peer]
            key = self._between(key, sender, self._rank)
        elif kind is Kind.RECV:
            unverified("a recv from any rank is not matched", UnverifiedKind.STAND_IN)
            self.missed.append(self._rank)
            return
        elif parsed.root is not None and kind is Kind.BROADCAST:
            sender = ranks[parsed.root]
        signature = signature_of(parsed, ranks)
        call = self._record(key, signature.key, signature.text)
        if kind not in REPLICATING and kind not in POINT_TO_POINT:
            return
        if sum(map(Tensor.numel, outputs)) > _MOST_SHARED_ELEMENTS:
            return
        if any(each.layout is not torch.strided or is_dataless(each) for each in outputs):
            return
        if call in self._known and sender != self._rank and kind is not Kind.SEND:
            for output, values in zip(outputs, self._receive(call, ()), strict=False):
                output.copy_(torch.tensor(values, dtype=output.dtype).view(output.shape))
        elif sender in (None, self._rank):
            self._share(call, [each.flatten().tolist() for each in outputs])
        elif not outputs[0].is_floating_point():
            self._await(call, sender)

    def _global(self, group: Any, rank: int | None, index: int | None) -> int:
        return (rank or 0) if index is None else self.call_logs[self._key_of(group)].ranks[index]

    def _collective(self, group: Any, name: str, root: int | None = None) -> Any:
        text = f"{name}({'' if root is None else f'root {root}'})"
        return self._record(self._key_of(group), text, text)

    def _all_gather_object(self, _: Any, object_list: Any, obj: Any, group: Any = None) -> None:
        if _is_member(group):
            call = self._collective(group, "all_gather_object")
            self._share(call, obj)
            object_list[:] = [self._receive(call, obj)] * dist.get_world_size(group)

    def _gather_object(
        self, _: Any, obj: Any, object_gather_list: Any = None, dst: Any = None,
        group: Any = None, group_dst: Any = None,
    ) -> None:  # fmt: skip
        if _is_member(group):
            self._collective(group, "gather_object", self._global(group, dst, group_dst))
            if object_gather_list is not None:
                object_gather_list[:] = [obj] * dist.get_world_size(group)

    def _broadcast_objects(
        self, _: Any, object_list: Any, src: Any = None, group: Any = None,
        device: Any = None, group_src: Any = None,
    ) -> None:  # fmt: skip
        if _is_member(group):
            root = self._global(group, src, group_src)
            call = self._collective(group, "broadcast_object_list", root)
            object_list[:] = self._from(root, call, object_list)

    def _scatter_objects(
        self, _: Any, scatter_object_output_list: Any, scatter_object_input_list: Any = None,
        src: Any = None, group: Any = None, group_src: Any = None,
    ) -> None:  # fmt: skip
        if _is_member(group):
            root = self._global(group, src, group_src)
            call = self._collective(group, "scatter_object_list", root)
            if objects := self._from(root, call, scatter_object_input_list):
                scatter_object_output_list[0] = objects[dist.get_rank(group)]

    def _send_objects(
        self, _: Any, object_list: Any, dst: Any = None, group: Any = None,
        device: Any = None, group_dst: Any = None, use_batch: bool = False,
    ) -> None:  # fmt: skip
        key = self._between(self._key_of(group), self._rank, self._global(group, dst, group_dst))
        self._share(self._record(key, "objects", "send_object_list()"), object_list)

    def _recv_objects(
        self, _: Any, object_list: Any, src: Any = None, group: Any = None,
        device: Any = None, group_src: Any = None, use_batch: bool = False,
    ) -> int:  # fmt: skip
        sender = self._global(group, src, group_src)
        key = self._between(self._key_of(group), sender, self._rank)
        call = self._record(key, "objects", "recv_object_list()")
        object_list[:] = self._from(sender, call, object_list)
        return sender

    def _from(self, sender: int, call: Any, own: Any) -> Any:
        if sender == self._rank:
            self._share(call, own)
            return own
        self._await(call, sender)
        return self._receive(call, own)


@functools.cache
def _returns_tensors(op: Any) -> bool:
    return len(op._schema.returns) == 2


def _is_member(group: Any) -> bool:
    return not distributed_c10d._rank_not_in_group(group)


def _imitate(call: ParsedCall) -> None:
    """Write the result of a collective in which every rank gives what this one does."""
    inputs, outputs = [] if call.in_place else call.inputs, call.outputs
    size = call.group.size()
    if not call.row.coalesced:
        _require_fit(call.kind, inputs, outputs, size)
    if any(map(is_dataless, (*inputs, *outputs))):
        for output in outputs:
            forget_values(output)
        return
    if inputs and outputs:
        source = torch.cat([each.flatten() for each in inputs])
        index, wanted = call.group.rank(), sum(map(Tensor.numel, outputs))
        if call.kind in (Kind.SCATTER, Kind.REDUCE_SCATTER):
            source = (
                source[index * wanted :][:wanted] if source.numel() == size * wanted else source
            )
        elif call.kind is Kind.ALL_TO_ALL and not call.input_splits:
            source = source.chunk(size)[index] if source.numel() % size == 0 < wanted else source
        if source.numel():
            values = source.repeat(-(-wanted // source.numel()))[:wanted]
            parts = values.split([each.numel() for each in outputs])
            for output, part in zip(outputs, parts, strict=True):
                output.copy_(part.view(output.shape))
    if (reduction := call.reduction) and reduction.name == "sum":
        for output in outputs:
            if output.dtype is not torch.bool:
                output.mul_(size)


def _require_fit(kind: Kind, inputs: list[Tensor], outputs: list[Tensor], size: int) -> None:
    """What a real backend would refuse."""
    if kind is Kind.ALL_GATHER and len(outputs) == 1:
        whole, part = outputs[0], inputs[0]
    elif kind is Kind.REDUCE_SCATTER and len(inputs) == 1:
        whole, part = inputs[0], outputs[0]
    else:
        if kind is Kind.ALL_GATHER and len(outputs) != size:
            raise RuntimeError(f"all_gather: {len(outputs)} output tensors for {size} ranks")
        return
    if whole.numel() != size * part.numel():
        raise RuntimeError(
            f"{kind} over {size} ranks: a tensor of shape {list(whole.shape)} is not "
            f"{size} of shape {list(part.shape)}"
        )
