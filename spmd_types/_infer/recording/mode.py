"""The dispatch mode that puts each kernel in the trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.distributed_calls import POINT_TO_POINT, Kind
from ..._dryrun.dataless import is_dataless
from ..._dryrun.untold import why_untold
from ..._runtime.tags import is_dtensor
from ..._script.stubs import generators
from ..._script.stubs.marks import first_gpu, gpu_of
from ..._torch.arguments import tensors_in
from ..._torch.c10d import ParsedCall, parse_call, spelling_of
from ..._torch.dispatch import KernelMode, composite_body
from ..._torch.frames import own_code_location
from ..._torch.private import (
    FAKE_MODE,
    DisableDispatch,
    Generator,
    get_dispatch_mode,
    in_backward,
)
from ..._verify.recording.gradients import items_of
from ..._verify.recording.kernels import COPIES, Traits, keep_versions, traits_of
from ..._verify.recording.routes import leaves_behind
from ..._verify.recording.writer import local_part
from ..trace import Collective, Divisor, Effect, Op, Site, Use
from .numbers import Numbers
from .weights import Weights
from .writer import MOST_EVENTS, Notes, TraceWriter

_OVERWRITING: Final = frozenset({"zero", "fill", "normal", "uniform", "random", "exponential"})
_SELECTING: Final = frozenset({"index", "index_select", "gather", "embedding"})
_SHUFFLES: Final = frozenset({"randperm", "multinomial"})
_MASKS: Final = frozenset({"bernoulli", "native_dropout"})
_UNSCALE: Final = "_amp_foreach_non_finite_check_and_unscale_"
_RUNNING_STATISTICS: Final = ("running_mean", "running_var")
_NUMBERS: Final = (int, float, bool)
_NOT_VALUES: Final = (Tensor, torch.device, Generator, torch.ScriptObject)


class TracingMode(KernelMode):
    def __init__(self, writer: TraceWriter, weights: Weights, numbers: Numbers) -> None:
        super().__init__()
        self._writer, self._weights, self._numbers = writer, weights, numbers
        self._functions_running = 0
        self._overwritten: dict[int, int] = {}
        """By storage, where in the trace a collective wrote to it that was given no gradient."""
        self.in_step = False

    @contextlib.contextmanager
    def inside_function(self) -> Iterator[None]:
        self._functions_running += 1
        try:
            yield
        finally:
            self._functions_running -= 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_followed = types and self._writer.is_on and get_dispatch_mode(FAKE_MODE) is None
        if is_followed and traits_of(func).is_random and args and is_dtensor(args[0]):
            with self._writer.aside():
                self._writer.notes(local_part(args[0])).was_drawn_by_dtensor = True
        if is_followed and torch.is_grad_enabled():
            # Autograd knows a DTensor, and not the tensor inside it.
            with self._writer.aside():
                flowing = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
                if traits_of(func).reads_values and not traits_of(func).only_aliases:
                    self._weights.note_reads(flowing)
                    self._writer.trace.computes_with_dtensors |= any(map(is_dtensor, flowing))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        writer = self._writer
        if not writer.is_on:
            return func(*args, **kwargs)
        if body := composite_body(func, args):
            return self.look_inside(body, args, kwargs)
        result, traits = func(*args, **kwargs), traits_of(func)
        if traits.only_aliases:
            if args and isinstance(args[0], Tensor):
                writer.viewed(args[0], result)
            return result
        try:
            with DisableDispatch():
                self._record(func, traits, args, kwargs, result)
        except Exception as error:
            writer.fail(error)
        return result

    def _record(
        self, func: Any, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        keep_versions(traits, args, kwargs)
        tensors, results = tensors_in((*args, *kwargs.values())), tensors_in(result)
        for each in tensors[:1] + results:
            if each.is_meta:
                return
        is_forward = torch.is_grad_enabled() or (self._functions_running and not in_backward())
        if traits.reads_values and is_forward:
            self._weights.note_reads(tensors)
            self.note_hidden_writes(tensors)
        if not traits.is_aten and spelling_of(func) and (call := parse_call(func, args, kwargs)):
            self._record_collective(call, results)
            return
        named = traits.named(args, kwargs)
        if traits.name == "_local_scalar_dense":
            self._numbers.note_read(self._writer.span(args[0]))
        elif traits.name in COPIES:
            self._record_copies(traits, named, result)
        elif traits.name.startswith(("_foreach_", "_fused_", "_amp_foreach")):
            items = items_of(traits, named)
            for at, item in enumerate(items):
                self._record_op(traits, item, results[at : at + 1])
        else:
            self._record_op(traits, named, results)
        if len(self._writer.trace.events) > MOST_EVENTS:
            self._writer.give_up(f"a rank runs more than {MOST_EVENTS:,} ops")

    def _record_copies(self, traits: Traits, named: Mapping[str, Any], result: Any) -> None:
        writer = self._writer
        for each in () if traits.writes else tensors_in(result):
            writer.notes(each, is_new=True)
        whole = named.get("src", named.get("self"))
        for source, target in COPIES[traits.name](named, result):
            if isinstance(whole, Tensor):
                writer.viewed(whole, source)
            old, new = writer.notes(source), writer.notes(target)
            new.is_blank, new.writes = False, new.writes + 1
            if not writer.has_trained:
                self._note_copied(source, target, isinstance(named.get("src"), torch.nn.Parameter))
            if new.is_state:
                new.written_at = own_code_location()
            read, written = writer.span_in(old, source), writer.span_in(new, target)
            writer.add(Op(0, Effect.COPY, (read,), (written,)))

    def _note_copied(self, source: Tensor, target: Tensor, is_from_weight: bool) -> None:
        old, new = self._writer.origin(source), self._writer.notes(target)
        new.made_at, new.is_random = old.made_at or new.made_at, old.is_random
        new.was_drawn_by_dtensor = old.was_drawn_by_dtensor
        new.is_tied = old.is_tied or is_from_weight
        if target.nbytes < target.untyped_storage().nbytes():
            new.parts = new.parts or {}
            new.parts[self._writer.span(target).start] = dataclasses.replace(new, parts=None)
        else:
            new.parts = None

    def _record_op(self, traits: Traits, named: Mapping[str, Any], results: list[Tensor]) -> None:
        writer, written = self._writer, traits.written(named)
        fresh = [x for x in results if all(x is not y for y in written)] if written else results
        if not (written or fresh):
            return
        reads, keys = _operands(traits, named)
        effect, factor = _effect(traits, named)
        site = None
        if effect in (Effect.DRAW, Effect.MASK):
            keys.append(self._state_drawn_from(named, (written or fresh)[0]))
        spans = tuple(map(writer.span, reads))
        notes = [writer.notes(x) for x in written] + [writer.notes(x, is_new=True) for x in fresh]
        outputs = tuple(map(writer.span_in, notes, written + fresh))
        is_update = effect is Effect.ADD and isinstance(reads[0], Tensor) and not self.in_step
        if effect in (Effect.DRAW, Effect.MASK) or not (reads or writer.has_trained):
            site = own_code_location()
        elif writer.has_trained and (is_update or effect is Effect.SCALE):
            is_after_backward = not (torch.is_grad_enabled() and reads[0].requires_grad)
            site = own_code_location() if is_after_backward and not in_backward() else None
            given = named.get("other", named.get("scalar"))
            if site and factor and self._numbers.note_use(Use.FACTOR, given):
                keys, factor = [], 1.0  # It stands for a value that is not known here.
        if traits.family in _SHUFFLES and is_dataless((written or fresh)[0]):
            writer.trace.lacks_indices_from = site
        for each in notes:
            each.is_blank, each.writes = traits.allocates, each.writes + 1
            if each.is_state:
                each.written_at = own_code_location()
            if not writer.has_trained:
                _note_origin(each, [writer.notes(x) for x in reads], traits.is_random, site)
        if traits.family == "div" and reads[0].requires_grad and torch.is_grad_enabled():
            self._note_divisor(reads, factor)
        writer.add(Op(hash((_code(traits.name), *keys)), effect, spans, outputs, factor, site))

    def _state_drawn_from(self, named: Mapping[str, Any], drawn: Tensor) -> int:
        given = named.get("generator")
        if source := generators.source_of(given, gpu_of(drawn)):
            if is_dataless(drawn):
                source.advance(drawn.numel())
            return generators.cpu_seed(source)
        if given is None and generators.is_seeded_apart():
            operands = tensors_in(list(named.values()))
            follows_operand = bool(operands) and first_gpu(operands) is None
            if why := why_untold(follows_operand=follows_operand):
                self._writer.give_up(
                    "CUDA's generator is seeded apart from the CPU's, and it is not known which "
                    f"of them draws at {own_code_location()}, since {why}"
                )
        return _peek(given, advances=is_dataless(drawn))

    def _note_divisor(self, reads: Sequence[Tensor], factor: float | None) -> None:
        if any(each.numel() != 1 for each in reads) or any(map(is_dataless, reads[1:])):
            return
        value = float(reads[1]) if reads[1:] else 1 / (factor or 1)
        if abs(value - round(value)) < 1e-6:
            self._writer.add(Divisor(round(value), own_code_location()))

    def _record_collective(self, whole: ParsedCall, returned: list[Tensor]) -> None:
        outputs = returned if whole.returns_output and not whole.transfers else whole.outputs
        calls = whole.transfers or [whole._replace(outputs=outputs)]
        if whole.itemwise and not whole.transfers:
            pairs = zip(whole.inputs, outputs, strict=True)
            calls = [whole._replace(inputs=[x], outputs=[y]) for x, y in pairs]
        for call in calls:
            if call.kind is not Kind.BARRIER:
                self._writer.add(self._collective(call))

    def note_hidden_writes(self, tensors: Sequence[Tensor]) -> None:
        """As after `all_reduce(x.data)`."""
        if not self._overwritten:
            return
        events = self._writer.trace.events
        for each in [x for x in tensors if x.grad_fn is not None and not _is_view_of_leaf(x)]:
            at = self._overwritten.pop(self._writer.notes(each).number, None)
            if at is not None and isinstance(call := events[at], Collective):
                events[at] = call._replace(cut=self._weights_behind([each]))

    def _weights_behind(self, flowing: Sequence[Tensor]) -> frozenset[int]:
        nodes = (each.grad_fn for each in flowing if each.grad_fn is not None)
        leaves = [*flowing, *(leaf for node in nodes for leaf in leaves_behind(node))]
        return frozenset(x for x in map(self._weights.known, leaves) if x is not None)

    def _collective(self, call: ParsedCall) -> Collective:
        writer, rank = self._writer, self._writer.trace.rank
        group = _ranks_of(call.group)
        root, cut = None if call.root is None else group[call.root], None
        if call.kind in POINT_TO_POINT:
            if call.peer is None:
                raise TypeError("a recv from any rank cannot be paired with its send")
            peer = group[call.peer]
            group = (rank, peer) if call.kind is Kind.SEND else (peer, rank)
            is_real = any(each.is_floating_point() for each in (*call.inputs, *call.outputs))
            if is_real and not self._functions_running:
                writer.trace.stage_peers.add(peer)
        elif torch.is_grad_enabled() and (flowing := [x for x in call.inputs if x.requires_grad]):
            cut = self._weights_behind(flowing)
        elif call.in_place and not (self._functions_running or in_backward()):
            # A scalar is a loss, reduced for the log.
            for each in (x for x in call.outputs if x.numel() > 1):
                self._overwritten[writer.notes(each).number] = len(writer.trace.events)
        name, given = call.reduction or ("", None)
        is_number = isinstance(given, (int, float))
        factor = 1 / len(group) if name == "avg" else float(given) if is_number and given else 1.0
        reads = tuple(map(writer.span, call.inputs))
        writes = tuple(writer.span(x, is_new=call.returns_output) for x in call.outputs)
        is_random = any(writer.notes(each).is_random for each in call.inputs)
        for notes in map(writer.notes, call.outputs):
            notes.is_blank, notes.is_tied, notes.parts = False, call.kind is Kind.BROADCAST, None
            notes.is_random, notes.writes = notes.is_random or is_random, notes.writes + 1
        is_sum = name in ("sum", "avg", "premul_sum")
        site = own_code_location()
        return Collective(call.kind, group, reads, writes, root, is_sum, factor, cut, site)


@functools.lru_cache(maxsize=256)
def _ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


@functools.lru_cache(maxsize=1 << 12)
def _code(value: object) -> int:
    """Unlike `hash`, the same in every process."""
    return zlib.crc32(str(value).encode())


def _is_view_of_leaf(tensor: Tensor) -> bool:
    """A weight may well be broadcast or averaged in place."""
    return tensor._base is not None and tensor._base.is_leaf


def _note_origin(notes: Notes, operands: Sequence[Notes], is_random: bool, site: Site) -> None:
    """For what may yet become a weight."""
    notes.is_random = is_random or any(each.is_random for each in operands)
    notes.made_at = site or (operands[0].made_at if operands else None)
    notes.was_drawn_by_dtensor |= any(each.was_drawn_by_dtensor for each in operands)
    notes.is_tied, notes.parts = False, None


def _operands(traits: Traits, named: Mapping[str, Any]) -> tuple[list[Tensor], list[Any]]:
    """The tensors whose values it reads, and what stands for its other arguments."""
    reads: list[Tensor] = []
    keys: list[Any] = []
    ignored: tuple[str, ...] = ("out", "found_inf") if traits.reads_values else ("self",)
    if traits.family in _OVERWRITING and traits.writes:
        ignored = ("self",)
    elif "batch_norm" in traits.name and named.get("training", "update" in traits.name):
        ignored = _RUNNING_STATISTICS
    for name, value in named.items():
        for each in value if isinstance(value, (list, tuple)) else (value,):
            if type(each) in _NUMBERS:
                keys.append(each)
            elif isinstance(each, Tensor) and name not in ignored:
                reads.append(each)
            elif not isinstance(each, _NOT_VALUES):
                keys.append(_code(each))
    return reads, keys


def _effect(traits: Traits, named: Mapping[str, Any]) -> tuple[Effect, float | None]:
    family = traits.family
    if traits.is_random and named.get("dropout_p") != 0 and "attention" not in family:
        return Effect.MASK if family in _MASKS else Effect.DRAW, None
    other = named.get("other", named.get("scalar"))
    if family in ("mul", "div") and isinstance(named.get("self"), Tensor):
        if isinstance(other, (int, float)) and other:
            return Effect.SCALE, other if family == "mul" else 1 / other
        if isinstance(other, Tensor) and other.numel() == 1:
            return Effect.SCALE, None
    if traits.name == _UNSCALE:
        return Effect.SCALE, None
    if family in ("add", "sub") and isinstance(other, Tensor):
        return Effect.ADD, None
    if family == "chunk_cat":
        return Effect.ADD, None
    return Effect.SELECT if family in _SELECTING else Effect.OTHER, None


def _peek(generator: torch.Generator | None, *, advances: bool) -> int:
    """A number that stands for its state. A draw with no data has not moved it on."""
    generator = generator or torch.default_generator
    state = generator.get_state()
    number = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
    if not advances:
        generator.set_state(state)
    return number
