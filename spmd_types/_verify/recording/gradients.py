"""Following gradients after backward: through reductions, clipping and edits, to their use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from ..._core.distributed_calls import REDUCING
from ..._torch.arguments import tensors_in
from ..._torch.c10d import ParsedCall
from ..._torch.frames import own_code_location
from ..._torch.private import in_backward
from ..tape import BackwardEntry, CopyEntry, GradientUse, Region, ScalingEntry, Source
from ..values import Stored
from .kernels import COPIES, Traits
from .writer import GradientTrace, TapeWriter, is_real_valued, is_whole_storage

_SCALING: Final = ("mul", "div", "neg")
_ADDING: Final = ("add", "sub")
_UPDATING: Final = (*_ADDING, "addcdiv", "addcmul", "lerp", "copy")
_UNSCALE: Final = "_amp_foreach_non_finite_check_and_unscale_"


class GradientWatch:
    def __init__(self, writer: TapeWriter) -> None:
        self._writer = writer
        self.collectives = 0
        self.passes = 0
        self.last_pass: BackwardEntry | None = None
        self.in_step = False
        self.has_optimizers: Callable[[], bool] = lambda: True
        self.on_update: Callable[[Tensor, bool], None] = lambda target, copies: None
        """Told of a tensor that is about to be changed by a gradient, outside an optimizer."""
        self.unedited: dict[Region, Stored] = {}
        self._used: set[Region] = set()
        self._has_read_number = self._has_norm = False
        self._clipped_copies: dict[Region, list[ScalingEntry]] = {}
        """Gradients that were scaled out of place. That is clipping only if they are then used."""

    def backward_starts(self) -> None:
        self.passes += 1
        self._clipped_copies, self._has_norm = {}, False
        self.unedited, self._used, self._has_read_number = {}, set(), False

    def _trace(self, tensor: Any) -> GradientTrace | None:
        return self._writer.notes(tensor).gradient if isinstance(tensor, Tensor) else None

    def note_use(self, tensors: Iterable[Tensor]) -> None:
        for notes in map(self._writer.notes, tensors):
            if notes.returned_by is not None:
                notes.returned_by.was_used = True

    def note_literal(self) -> None:
        """`torch.tensor(norms)` reads its numbers where no mode sees it."""
        self._has_read_number |= self._has_norm

    def note_given(self, gradient: Region) -> None:
        """An update is about to receive this memory."""
        for region in [each for each in self._clipped_copies if each.overlaps(gradient)]:
            for entry in self._clipped_copies.pop(region):
                self._writer.add(dataclasses.replace(entry, region=region))

    def before_op(self, traits: Traits, named: Mapping[str, Any], read: Sequence[Tensor]) -> None:
        if not self.passes or not any(map(self._trace, read)):
            return
        self.note_use(read)
        if traits.name == "_local_scalar_dense":
            self._has_read_number = True
        is_after_backward = self.in_step or not in_backward()
        if is_after_backward and self.last_pass and traits.family not in ("zero", "fill"):
            self.last_pass.was_read = True
        for item in items_of(traits, named):
            target, others = _operands(item)
            if traits.family in _UPDATING and not self.in_step and target is not None:
                copies = traits.family == "copy"
                is_changed = any(self._trace(x) and x.numel() == target.numel() for x in others)
                if is_changed and (is_after_backward or not copies):
                    self.on_update(target, copies)
            if not is_after_backward:
                continue
            if not self._is_linear(traits, item):
                self._before_nonlinear(traits, target, tensors_in([others, target]))
            elif traits.writes and target is not None and self._trace(target):
                for entry in self._scaling(traits, item, target):
                    self._writer.add(entry)

    def _is_linear(self, traits: Traits, item: Mapping[str, Any]) -> bool:
        """Whether the op only copies or scales gradients, or adds them to each other."""
        target, others = _operands(item)
        if traits.name in COPIES or traits.name == _UNSCALE or traits.family == "zero":
            return True
        if traits.family in _SCALING:
            factors = [x for x in (target, *others) if x is not None and x.ndim and x.numel() > 1]
            return len(factors) <= 1 and (
                traits.family != "div" or all(x is target for x in factors)
            )
        traces = [self._trace(each) for each in (target, *others)]
        is_sum = traits.family in _ADDING and len(traces) == 2
        return is_sum and all(each and each.is_linear for each in traces)

    def _scaling(
        self, traits: Traits, item: Mapping[str, Any], scaled: Tensor
    ) -> Iterator[ScalingEntry]:
        """A factor that was worked out from gradients is taken for clipping."""
        if scaled.layout is not torch.strided or not scaled.numel():
            return
        factor = item.get("inv_scale", item.get("other", item.get("scalar")))
        factor = item["self"] if factor is scaled else factor
        if traits.name != _UNSCALE:
            if traits.family not in ("mul", "div") or not _is_number(factor):
                return
            is_computed = self._has_read_number and not _is_ratio(float(factor))
            if not (self._trace(factor) if isinstance(factor, Tensor) else is_computed):
                return
        number = float(factor)
        number = 1 / number if traits.family == "div" and number else number
        region, is_clipping = self._writer.region(scaled), traits.name != _UNSCALE
        yield ScalingEntry(region, number, own_code_location(), is_clipping)

    def _carry_clipping(self, traits: Traits, item: Mapping[str, Any], output: Tensor) -> None:
        """As in `grad.copy_(grad * factor)`, or `p.grad = p.grad * factor`."""
        operands = tensors_in([item.get("src", item.get("self")), item.get("other")])
        source = max(operands, key=Tensor.numel, default=None)
        if source is None or source is output or source.shape != output.shape:
            return
        if source.layout is torch.strided and output.layout is torch.strided:
            region = self._writer.region
            earlier = self._clipped_copies.get(region(source), ())
            if entries := [*earlier, *self._scaling(traits, item, source)]:
                self._clipped_copies[region(output)] = entries

    def _carry_unedited(self, item: Mapping[str, Any], output: Tensor) -> None:
        """As in `p.grad = p.grad.clamp(-1, 1)`."""
        writer = self._writer
        for each in tensors_in(list(item.values())) if output.layout is torch.strided else ():
            trace = self._trace(each)
            is_alike = each.layout is torch.strided and each.shape == output.shape
            if trace is None or each is output or not is_alike:
                continue
            before = self.unedited.get(writer.region(each))
            if before := before or (writer.values.keep(each) if trace.is_linear else None):
                self.unedited[writer.region(output)] = before
                return

    def _before_nonlinear(
        self, traits: Traits, target: Tensor | None, operands: Sequence[Tensor]
    ) -> None:
        writer = self._writer
        for each in operands:
            trace = self._trace(each)
            if not (trace and trace.is_linear and each.layout is torch.strided):
                continue
            region = writer.region(each)
            if traits.writes and each is target and not self.in_step:
                self.unedited.setdefault(region, writer.values.keep(each))
            is_followed = self.in_step or not self.has_optimizers()
            if (
                trace.is_reduced
                and is_followed
                and traits.is_elementwise
                and region not in self._used
            ):
                self._used.add(region)
                factor = 1.0 if self.in_step else trace.factor
                writer.add(GradientUse(region, writer.values.keep(each), factor))

    def after_op(
        self,
        traits: Traits,
        named: Mapping[str, Any],
        read: Sequence[Tensor],
        written: Sequence[Tensor],
        fresh: Sequence[Tensor],
        is_copy: bool,
    ) -> None:
        if not self.passes:
            return
        notes = self._writer.notes
        sources = [x for x in read if not (is_copy and any(x is y for y in written))]
        traces = [each for each in map(self._trace, sources) if each]
        if in_backward() and not self.in_step:
            for each in (*written, *fresh):
                known = notes(each).gradient
                if not (known and known.is_reduced) or is_whole_storage(each):
                    notes(each).gradient = traces[0] if traces and is_copy else GradientTrace()
            return
        if not traces:
            for each in filter(is_whole_storage, written):
                notes(each).gradient = None
            return
        self._has_norm |= any(each.numel() == 1 for each in fresh)
        items = items_of(traits, named)
        outputs = [*written, *fresh]
        for at, output in enumerate(outputs):
            item = items[at] if len(items) == len(outputs) else items[0]
            trace = self._result(traits, item, traces, output, is_fresh=at >= len(written))
            if trace.is_linear and not self.in_step and (is_copy or traits.family in _SCALING):
                self._carry_clipping(traits, item, output)
            elif not (trace.is_linear or self.in_step) and (is_copy or traits.is_elementwise):
                self._carry_unedited(item, output)
            # What an optimizer has made of a gradient is state or a weight.
            if trace.is_linear or not self.in_step:
                notes(output).gradient = trace
            elif at >= len(written) or is_whole_storage(output):
                notes(output).gradient = None

    def _result(
        self,
        traits: Traits,
        item: Mapping[str, Any],
        traces: Sequence[GradientTrace],
        output: Tensor,
        *,
        is_fresh: bool,
    ) -> GradientTrace:
        target, others = _operands(item)
        trace = max(traces, key=lambda each: (each.is_linear, each.is_reduced))
        if not self._is_linear(traits, item):
            return GradientTrace(False, edited_at=trace.edited_at or own_code_location())
        if traits.family not in _SCALING:
            return trace
        source = max((x for x in (target, *others) if x is not None), key=Tensor.numel)
        trace = self._trace(source) or trace
        if is_fresh and trace.is_linear:
            factor = item.get("other", item.get("scalar", -1.0))
            factor = item["self"] if factor is source else factor
            is_plain = source.layout is torch.strided and is_real_valued(source)
            if is_plain and source.shape == output.shape and _is_number(factor) and float(factor):
                region = self._writer.region
                pair = Source(region(source), None), region(output)
                self._writer.add(CopyEntry([pair], is_scaled=True))
                number = 1 / float(factor) if traits.family == "div" else float(factor)
                return trace._replace(factor=trace.factor * number)
        return trace

    def after_collective(self, call: ParsedCall) -> None:
        self.note_use(call.inputs)
        self.collectives += call.group.size() > 1
        trace = next(filter(None, map(self._trace, call.inputs)), None)
        if trace and call.kind in REDUCING and (self.in_step or not self.has_optimizers()):
            trace = trace._replace(is_reduced=True, factor=1.0)
        for each in call.outputs:
            if trace or is_whole_storage(each):
                self._writer.notes(each).gradient = trace


def items_of(traits: Traits, named: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The arguments of an op, or those of each op that a foreach op stands for."""
    first = named.get("self")
    if not isinstance(first, list):
        return [named]
    return [
        {k: v[at] if isinstance(v, list) and len(v) == len(first) else v for k, v in named.items()}
        for at in range(len(first))
    ]


def _operands(item: Mapping[str, Any]) -> tuple[Tensor | None, list[Tensor]]:
    first = item.get("self")
    others = tensors_in([value for name, value in item.items() if name != "self"])
    return first if isinstance(first, Tensor) else None, others


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
    return is_scalar or isinstance(value, (int, float))


def _is_ratio(number: float) -> bool:
    """Whether it is a count or its inverse, such as the number of ranks."""
    return not number or any(
        abs(x - round(x)) < 1e-9 and abs(x) > 0.5 for x in (number, 1 / number)
    )
