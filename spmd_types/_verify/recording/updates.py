"""Backward passes and updates: where the losses are, and what each optimizer receives."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from ..._checker.autograd.backward import IMPLICIT
from ..._checker.mode import unchecked
from ..._runtime.scope import current_scope
from ..._runtime.tags import is_dtensor
from ..._script.steps import StopScript
from ..._torch.frames import own_code_location
from ..._torch.patching import Original, Patches
from ..._torch.private import in_backward
from ..tape import BackwardEntry, Held, Root, UpdateEntry
from .aftermath import AftermathWatch
from .gradients import GradientWatch
from .origins import Origins
from .routes import Routes
from .weights import Weights
from .writer import GradientTrace, TapeWriter, has_values, local_part

# An optimizer that is seldom stepped, or never, is waited for this many times as long.
_PATIENCE: Final = 6
_BY_HAND: Final = 0
_ENGINE_PARAMETERS: Final = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")


@dataclasses.dataclass
class _Step:
    optimizer: Optimizer
    entry: UpdateEntry | None = None
    tensors: Sequence[Tensor] = ()
    has_inner: bool = False
    hook: Any = None


class Updates:
    """It stops the script when that is about to make more than `limit` steps."""

    def __init__(
        self,
        writer: TapeWriter,
        weights: Weights,
        routes: Routes,
        gradients: GradientWatch,
        origins: Origins,
        aftermath: AftermathWatch,
        limit: int | None,
        show: Callable[[str], None],
    ) -> None:
        self._writer, self._weights, self._routes = writer, weights, routes
        self._gradients, self._origins, self._aftermath = gradients, origins, aftermath
        self._limit, self._show = limit, show
        self._numbers: MutableMapping[Optimizer, int] = weakref.WeakKeyDictionary()
        self._steps: Counter[int] = Counter()
        self._stepped_after: dict[int, int] = {}
        """For each optimizer, how many backward passes there had been at its last step."""
        self._running: list[_Step] = []
        self._in_closure = self.has_stopped = False
        self._is_new_round = True
        self._filled: frozenset[int] = frozenset()
        self._cleared: set[int] = set()
        self._returned: dict[int, Tensor] = {}
        """What `autograd.grad` last gave for each weight."""
        self._by_hand: dict[int, tuple[Tensor, Held]] = {}
        gradients.has_optimizers = lambda: bool(self._numbers)
        gradients.on_update = self._update_by_hand

    def patch(self, patches: Patches) -> None:
        @patches.wrap(Optimizer, "__init__")
        def make(original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._number(optimizer)

        @patches.wrap(Optimizer, "zero_grad")
        def clear(original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            known = map(self._weights.known, _parameters(optimizer))
            self._cleared.update(weight.number for weight in known if weight)
            original(optimizer, *args, **kwargs)

        patches.add(lambda: optimizer_module.register_optimizer_step_pre_hook(self._start).remove)
        patches.add(lambda: optimizer_module.register_optimizer_step_post_hook(self._end).remove)

    def _number(self, optimizer: Optimizer) -> int:
        return self._numbers.setdefault(optimizer, self._writer.new_number())

    def run_backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Stands for the engine's."""
        given = dict(zip(_ENGINE_PARAMETERS, args, strict=False)) | kwargs
        accumulates, writer = bool(given.get("accumulate_grad")), self._writer
        is_part_of_loss = given["create_graph"] and not accumulates
        if in_backward() or self._routes.thread.body or is_part_of_loss:
            return original(*args, **kwargs)
        if not self._in_closure:
            self._running, self._gradients.in_step = [], False
        self._is_new_round = True
        self._gradients.backward_starts()
        self._show(f"step {max(self._steps.values(), default=0) + 1}: backward")
        entry = None
        if writer.is_active:
            with writer.aside(), torch.enable_grad():
                self._finish_by_hand()
                writer.add(entry := self._backward_entry(given, accumulates))
        result = original(*args, **kwargs)
        self._gradients.last_pass = entry
        if writer.is_active:
            with writer.aside():
                self._filled = self._with_gradients()
                self._mark_gradients()
                for leaf, gradient in (
                    () if accumulates else zip(given["inputs"], result, strict=True)
                ):
                    if gradient is not None:
                        writer.notes(local_part(gradient)).returned_by = entry
                        if isinstance(leaf, Tensor) and (weight := self._weights.known(leaf)):
                            self._returned[weight.number] = gradient
        return result

    def _backward_entry(self, given: Mapping[str, Any], accumulates: bool) -> BackwardEntry:
        writer, roots = self._writer, []
        for root, seed in zip(given["tensors"], given["grad_tensors"], strict=True):
            if not isinstance(root, Tensor) or seed is None or local_part(root).is_meta:
                continue
            local, source = local_part(root), self._routes.source(root)
            self._gradients.note_use([local_part(seed)])
            is_large = local.numel() != 1
            value = writer.values.keep(local, digest_only=is_large) if has_values(local) else None
            value = value if is_large else writer.notes(local).own_value or value
            kept = None if IMPLICIT in seed.__dict__ else writer.values.keep(local_part(seed))
            roots.append(Root(source, kept, value, writer.notes(local_part(seed)).was_received))
        inputs = [each for each in given.get("inputs") or () if isinstance(each, Tensor)]
        known = (self._weights.known(each) for each in inputs)
        only = frozenset(each.number for each in known if each) if inputs else None
        holding = self._with_gradients()
        cleared, self._cleared = frozenset(self._cleared) | (self._filled - holding), set()
        number, site = self._gradients.passes, own_code_location()
        return BackwardEntry(number, roots, accumulates, only, cleared, holding, site)

    def _mark_gradients(self) -> None:
        """One that is a view of what backward was given has passed through no op."""
        for leaf, _ in self._weights:
            if leaf.is_leaf and leaf.grad is not None:
                notes = self._writer.notes(local_part(leaf.grad))
                notes.gradient = notes.gradient or GradientTrace()

    def _with_gradients(self) -> frozenset[int]:
        return frozenset(
            weight.number
            for leaf, weight in self._weights
            if leaf.is_leaf
            and leaf.grad is not None
            and has_values(gradient := local_part(leaf.grad))
            and (gradient.layout is not torch.strided or gradient.any())
        )

    def _start(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        for outer in self._running:
            outer.has_inner = True
            if outer.entry is not None:
                outer.entry.is_superseded = True
        self._count(self._number(optimizer), may_stop=not self._running)
        step = _Step(optimizer)
        self._running.append(step)
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            # It comes after the optimizer's own hooks, which may reduce or clip.
            step.hook = optimizer.register_step_pre_hook(lambda *_: self._receive(step))
            return None
        wrap = functools.partial(self._receiving_after, step)
        return (args[0], *map(wrap, args[1:])), {name: wrap(x) for name, x in kwargs.items()}

    def _receiving_after(self, step: _Step, closure: Any) -> Any:
        if not callable(closure):
            return closure

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            outer, self._in_closure, self._gradients.in_step = self._in_closure, True, False
            try:
                result = closure(*args, **kwargs)
            finally:
                self._in_closure = outer
            self._receive(step)
            return result

        return evaluate

    def _count(self, number: int, *, may_stop: bool) -> None:
        """Steps with no backward between them are parts of one."""
        passes, steps, limit = self._gradients.passes, self._steps, self._limit
        if self._stepped_after.get(number) == passes:
            return
        if limit is not None and may_stop:
            all_done = all(steps[each] >= limit for each in (number, *self._numbers.values()))
            if all_done or self._writer.rounds >= _PATIENCE * limit + max(steps[number], limit):
                self._writer.add(UpdateEntry(number, [], own_code_location(), is_made=False))
                self.has_stopped = True
                raise StopScript
        self._stepped_after[number] = passes
        steps[number] += 1

    def stop_if_done(self) -> None:
        """Before something that cannot be taped."""
        steps, limit = self._steps, self._limit
        if limit and steps and all(steps[x] >= limit for x in (*steps, *self._numbers.values())):
            self.has_stopped = True
            raise StopScript

    def _receive(self, step: _Step) -> None:
        writer = self._writer
        if writer.is_active and not step.has_inner:
            groups = step.optimizer.param_groups
            pairs = [(x, group) for group in groups for x in group["params"] if _is_trained(x)]
            gradients = [_gradient_as_placed(each) for each, _ in pairs]
            with writer.aside():
                held = [self._held(x, g) for (x, _), g in zip(pairs, gradients, strict=True)]
                for each, (tensor, group) in zip(held, pairs, strict=True):
                    each.settings = _settings(group)
                    if not writer.rounds:
                        each.state = self._state(step.optimizer.state.get(tensor, {}))
                step.tensors = [each for each, _ in pairs]
                step.entry = UpdateEntry(self._number(step.optimizer), held, own_code_location())
                self._add(step.entry, step.tensors)
        elif self._is_new_round and not step.has_inner:
            self._is_new_round, writer.rounds = False, writer.rounds + 1
            with writer.aside():  # The tape has ended. These will be unknown, by name.
                for trained in filter(_is_trained, _parameters(step.optimizer)):
                    self._weights.describe(trained, is_held=True)
        self._gradients.in_step = True

    def _state(self, state: Mapping[str, Any]) -> tuple[Any, ...]:
        tensors = (local_part(x) for x in state.values() if isinstance(x, Tensor))
        return tuple(self._writer.values.keep(each, digest_only=True) for each in tensors)

    def _add(self, entry: UpdateEntry, tensors: Sequence[Tensor]) -> None:
        if self._is_new_round:
            self._aftermath.finish()
            self._origins.look_at_state(before_update=True)
            self._is_new_round = False
            self._writer.rounds += 1
            self._show(f"step {max(self._steps.values())}: update")
        for held, tensor in zip(entry.held, tensors, strict=True):
            self._aftermath.watch(held, local_part(tensor))
        self._writer.add(entry)

    def _held(self, tensor: Tensor, gradient: Tensor | None) -> Held:
        writer, local = self._writer, local_part(tensor)
        number = self._weights.describe(tensor, is_held=True).number
        held = Held(number, writer.region(local), writer.values.keep(local), None, None)
        held.was_dropped = gradient is None and number in self._filled
        if gradient is not None and has_values(gradient := local_part(gradient)):
            self._gradients.note_use([gradient])
            held.gradient = writer.values.keep(gradient)
            if gradient.layout is torch.strided:
                held.gradient_region = writer.region(gradient)
                self._gradients.note_given(held.gradient_region)
                held.unedited = self._gradients.unedited.get(held.gradient_region)
            trace = writer.notes(gradient).gradient
            held.edited_at, held.is_from_backward = trace and trace.edited_at, bool(trace)
        return held

    def _end(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._running:
            return
        step, writer = self._running.pop(), self._writer
        if step.hook is not None:
            step.hook.remove()
        self._gradients.in_step = bool(self._running)
        if writer.is_active and step.entry is not None and not step.has_inner:
            with writer.aside():
                for held, tensor in zip(step.entry.held, step.tensors, strict=True):
                    self._note_result(held, tensor)
        if not self._running:
            writer.flush()

    def _note_result(self, held: Held, tensor: Tensor) -> None:
        if has_values(local := local_part(tensor)):
            held.after = self._writer.values.keep(local)
            self._writer.notes(local).gradient = None

    def _update_by_hand(self, target: Tensor, copies: bool) -> None:
        if copies and self._numbers:
            return
        for leaf in self._weights.overlapping(target):
            number = self._weights.describe(leaf).number
            is_held = any(leaf is x for each in self._numbers for x in _parameters(each))
            if number in self._by_hand or is_held:
                continue
            self._count(_BY_HAND, may_stop=True)
            gradient = self._returned.get(number) if leaf.grad is None else leaf.grad
            held = self._held(leaf, gradient)
            self._by_hand[number] = leaf, held
            self._add(UpdateEntry(None, [held], own_code_location()), [leaf])

    def _finish_by_hand(self) -> None:
        """An update by hand has no end of its own. The next backward, or the script's, is one."""
        updated, self._by_hand, self._returned = self._by_hand, {}, {}
        if updated:
            self._writer.flush()

    def script_ends(self) -> None:
        self._aftermath.finish()
        for leaf, held in self._by_hand.values():
            self._note_result(held, leaf)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _is_trained(tensor: Tensor) -> bool:
    return (tensor.requires_grad or tensor.grad is not None) and has_values(local_part(tensor))


def _gradient_as_placed(parameter: Any) -> Tensor | None:
    """A DTensor's gradient may be a pending sum, which the optimizer's first op would make."""
    with unchecked(current_scope(), observed=True), torch.no_grad():
        gradient = parameter.grad
        if is_dtensor(gradient) and gradient.placements != parameter.placements:
            gradient = gradient.redistribute(placements=parameter.placements)
        found: Tensor | None = gradient
        return found


def _settings(group: Mapping[str, Any]) -> dict[str, object]:
    """Those that are numbers, such as the learning rate."""
    settings: dict[str, object] = {}
    for name, value in group.items():
        parts = value if isinstance(value, tuple) else (value,)
        numbers = [x.item() if isinstance(x, Tensor) and x.numel() == 1 else x for x in parts]
        if numbers and all(isinstance(x, (int, float)) for x in numbers):
            settings[name] = numbers[0] if len(numbers) == 1 else tuple(numbers)
    return settings
