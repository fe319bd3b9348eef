"""The dispatch mode that puts each kernel on the tape."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..._core.distributed_calls import REPLICATING, Kind
from ..._script.stubs.generators import state_to_repeat
from ..._script.stubs.kernels.triton import WILL_WRITE
from ..._torch.arguments import tensors_in
from ..._torch.c10d import ParsedCall, parse_call, spelling_of
from ..._torch.dispatch import KernelMode, composite_body
from ..._torch.frames import own_code_location
from ..._torch.private import FAKE_MODE, DisableTorchFunction, get_dispatch_mode
from ..tape import CopyEntry, GapEntry, OpEntry, Operand, Source
from .aftermath import AftermathWatch
from .collectives import entry_for, separate_calls
from .functions import is_meant_cut
from .gradients import GradientWatch
from .kernels import COPIES, Traits, keep_versions, traits_of
from .origins import Origins
from .routes import Routes
from .widening import Widening
from .writer import TapeWriter, is_real_valued, is_whole_storage, local_part

_EXTREMES: Final = ("max", "min")


class TapingMode(KernelMode):
    def __init__(
        self,
        writer: TapeWriter,
        routes: Routes,
        gradients: GradientWatch,
        origins: Origins,
        aftermath: AftermathWatch,
        widening: Widening | None,
    ) -> None:
        super().__init__()
        self._writer, self._routes, self._widening = writer, routes, widening
        self._gradients, self._origins, self._aftermath = gradients, origins, aftermath
        self._handing_on = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_wrapped = types and any(local_part(x) is not x for x in tensors_in((args, kwargs)))
        if not is_wrapped or get_dispatch_mode(FAKE_MODE) is not None:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if self._handing_on:
            self._handing_on = False
            return NotImplemented
        with DisableTorchFunction():
            return self._run_wrapped(func, args, kwargs or {})

    def _run_wrapped(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Autograd knows only the wrappers, so note which of their parts take gradients."""
        traits, body = traits_of(func), None
        if self._widening:
            args, kwargs = self._widening.requests(traits, args, kwargs)
        tensors = tensors_in((args, kwargs))
        if self._writer.is_active:
            with self._writer.aside():
                inputs = [(each, self._routes.route_of(each)) for each in tensors]
                body = self._routes.enter(inputs, is_function=False)
        self._handing_on = True
        try:
            result = self.look_inside(func, args, kwargs)
        finally:
            self._handing_on = False
            if body is not None:
                self._routes.leave(body)
        if body is not None and traits.only_aliases:
            self._note_views(traits, tensors[0], result)
        return result

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if body := composite_body(func, args):
            return self.look_inside(body, args, kwargs)
        traits, writer = traits_of(func), self._writer
        if self._widening:
            args, kwargs = self._widening.requests(traits, args, kwargs)
        if traits.only_aliases:
            result = func(*args, **kwargs)
            if writer.is_active and isinstance(args[0], Tensor):
                self._note_views(traits, args[0], result)
            return result
        tensors = tensors_in((args, kwargs))
        finish = None
        if writer.is_active and not any(each.is_meta for each in tensors):
            with writer.aside():
                call = parse_call(func, args, kwargs) if spelling_of(func) else None
                if call is not None:
                    finish = self._start_collective(call)
                else:
                    finish = self._start_op(func, traits, args, kwargs, tensors)
        if self._widening:
            args, kwargs = self._widening.operands(traits, args, kwargs)
        result = func(*args, **kwargs)
        keep_versions(traits, args, kwargs)
        if finish is not None:
            with writer.aside():
                finish(result)
        return result

    def _note_views(self, traits: Traits, base: Tensor, result: Any) -> None:
        with self._writer.aside():
            cuts = traits.family == "detach" and is_meant_cut(self._routes.thread.body, base)
            views = [each for each in tensors_in(result) if each is not base]
            self._routes.viewed(base, views, cuts=cuts)
            if traits.name == "lift_fresh" and not base.is_meta:
                self._writer.notes(base).made_at = own_code_location()
                self._gradients.note_literal()

    def _start_op(
        self,
        func: Any,
        traits: Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> Any:
        named = traits.named(args, kwargs)
        read = tensors if traits.reads_values else []
        routes = {id(each): self._routes.route_of(each) for each in read}
        flows = any(route is not None for route in routes.values())
        if body := self._routes.thread.body:
            overwritten = traits.written(named)
            if named.get("beta") == 0:  # As in `baddbmm`, which then ignores what `self` holds.
                overwritten = [*overwritten, *tensors_in([named.get("self")])]
            numbers = {
                self._writer.notes(x).number for x in read if all(x is not y for y in overwritten)
            }
            body.is_opaque |= not body.blank.isdisjoint(numbers)
        is_copy = traits.name in COPIES and _copies_plainly(named, tensors)
        entry = (
            self._op_entry(func, traits, args, kwargs, routes) if flows and not is_copy else None
        )
        if not flows:
            self._gradients.before_op(traits, named, read)
        self._aftermath.before_op(traits, named, read)
        return functools.partial(self._finish_op, traits, named, read, routes, entry, is_copy)

    def _op_entry(
        self,
        func: Any,
        traits: Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        routes: dict[int, int | None],
    ) -> OpEntry | list[Source]:
        """The entry, less its outputs. For an op that cannot be run again, what is behind it."""
        writer, tensors = self._writer, tensors_in((args, kwargs))
        flowing = [each for each in tensors if routes[id(each)] is not None]
        if not traits.is_aten:
            return [Source(writer.region(each), routes[id(each)]) for each in flowing]
        operands: list[Operand] = []

        def stored(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None if isinstance(value, torch.Generator) else value
            route = routes[id(value)]
            source = None if route is None else Source(writer.region(value), route)
            operands.append(Operand(writer.values.keep(value), source, value.is_conj()))
            return operands[-1]

        kept_args, kept_kwargs = tree_map(stored, (list(args), kwargs))
        constants = [each for each in tensors if routes[id(each)] is None]
        origins = self._origins.read_by(traits, traits.named(args, kwargs), constants)
        first, site = flowing[0], own_code_location()
        entry = OpEntry(
            str(func),
            kept_args,
            kept_kwargs,
            operands,
            (),
            0,
            first.dtype,
            first.device,
            site,
            origins,
        )
        if traits.is_random:
            generator = kwargs.get("generator") or _default_generator(first.device)
            state = state_to_repeat(args, kwargs)
            entry.generator = writer.values.keep(generator.get_state() if state is None else state)
        return entry

    def _finish_op(
        self,
        traits: Traits,
        named: dict[str, Any],
        read: list[Tensor],
        routes: dict[int, int | None],
        entry: OpEntry | list[Source] | None,
        is_copy: bool,
        result: Any,
    ) -> None:
        writer, body, written = self._writer, self._routes.thread.body, traits.written(named)
        fresh = [x for x in tensors_in(result) if all(x is not y for y in written)]
        if any(each.is_meta for each in fresh):
            return
        outputs = [*written, *fresh]
        real = [each for each in outputs if is_real_valued(each)]
        flows = any(route is not None for route in routes.values())
        if is_copy and real:
            self._add_copies(traits, named, result, routes)
        elif isinstance(entry, OpEntry) and real:
            entry.outputs = [writer.region(x) if is_real_valued(x) else None for x in outputs]
            entry.written = len(written)
            writer.add(entry)
        elif isinstance(entry, list):
            reason = f"`{traits.name}` has no derivative that can be taken here"
            for each in real:
                writer.add(GapEntry(writer.region(each), entry, reason, own_code_location()))
            if body is not None:
                body.is_opaque = True
        if flows:
            # A conjugate is written out below autograd, for the op that reads it.
            flowing = (x for x in read if routes[id(x)] is not None)
            is_seen = any(x.requires_grad and not x.is_conj() for x in flowing)
            self._routes.derived(real, unseen=not is_seen or traits is traits_of(WILL_WRITE))
            self._origins.after_flowing_op(traits, named, read, outputs)
        else:
            self._gradients.after_op(traits, named, read, written, fresh, is_copy)
            self._origins.after_op(traits, named, read, outputs)
        for each in outputs:
            notes = writer.notes(each)
            if body is not None:
                is_blank = traits.allocates and is_real_valued(each) and each.numel()
                (body.blank.add if is_blank else body.blank.discard)(notes.number)
            if not flows and is_whole_storage(each):
                notes.live_in = -1
            if not is_copy:
                notes.tied_over = None
            if not read and not writer.rounds:
                notes.made_at = notes.made_at or own_code_location()
            if traits.is_random and not writer.rounds:
                notes.drawn_at = own_code_location()

    def _add_copies(
        self,
        traits: Traits,
        named: dict[str, Any],
        result: Any,
        routes: dict[int, int | None],
    ) -> None:
        writer, pairs = self._writer, []
        by_storage = {
            writer.notes(x).number: routes.get(id(x))
            for name, value in named.items()
            for x in tensors_in(value)
            if name not in traits.writes
        }
        for source, target in COPIES[traits.name](named, result):
            if not (is_real_valued(source) and is_real_valued(target) and target.numel()):
                continue
            old, new = writer.notes(source), writer.notes(target)
            route = routes.get(id(source), by_storage[old.number])
            pairs.append((Source(writer.region(source), route), writer.region(target)))
            new.was_received, new.made_at = old.was_received, new.made_at or old.made_at
            new.drawn_at = old.drawn_at or new.drawn_at
            from_weight = traits.name == "copy_" and isinstance(named["src"], torch.nn.Parameter)
            new.tied_over = () if from_weight else old.tied_over
        cuts = any(routes.get(id(each)) is not None for each in traits.written(named))
        writer.add(CopyEntry(pairs, cuts))

    def _start_collective(self, call: ParsedCall) -> Any:
        self._aftermath.before_collective(call)
        routes = {id(each): self._routes.route_of(each) for each in call.inputs}
        reduction = call.reduction.name if call.reduction else None
        keep = self._writer.values.keep
        values = {
            id(x): keep(x)
            for x in call.inputs
            if reduction in _EXTREMES and routes[id(x)] is not None
        }
        for each in call.inputs:
            notes = self._writer.notes(each)
            if notes.is_derived and each.numel() == 1 and routes[id(each)] is None:
                notes.own_value = notes.own_value or keep(each)
        return functools.partial(self._finish_collective, call, routes, values)

    def _finish_collective(
        self, whole: ParsedCall, routes: dict[int, int | None], values: dict[int, Any], result: Any
    ) -> None:
        writer, body = self._writer, self._routes.thread.body
        for call in separate_calls(whole, tensors_in(result)):
            if any(each.layout is not torch.strided for each in call.inputs):
                continue  # A sparse gradient.
            inputs = [Source(writer.region(x), routes.get(id(x))) for x in call.inputs]
            entry = entry_for(writer, call, inputs)
            entry.value = values.get(id(call.inputs[0])) if call.inputs else None
            flows = any(each.route is not None for each in inputs)
            entry.is_raw = flows and body is None and not call.returns_output
            entry.of_gradients = any(writer.notes(each).gradient for each in call.inputs)
            writer.add(entry)
            # What a Function receives may depend on weights, though nothing that it gave does.
            if flows or (body is not None and body.is_function):
                self._routes.derived(call.outputs, unseen=not call.returns_output)
            self._gradients.after_collective(call)
            self._origins.after_collective(call)
            for notes in map(writer.notes, call.outputs):
                notes.was_received = call.kind is Kind.RECV
                notes.tied_over = entry.ranks if call.kind in REPLICATING else None
                if body is not None:
                    body.blank.discard(notes.number)
            if body is not None and len(entry.ranks) > 1:
                body.communicates = True


def _copies_plainly(named: dict[str, Any], tensors: list[Tensor]) -> bool:
    """Not from real numbers to complex ones, say."""
    dtypes = [each.dtype for each in tensors] + [named.get("dtype") or tensors[0].dtype]
    return len({dtype.is_complex for dtype in dtypes}) == 1 and all(
        each.layout is torch.strided and not (each.is_conj() or each.is_nested) for each in tensors
    )


def _default_generator(device: torch.device) -> Any:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
