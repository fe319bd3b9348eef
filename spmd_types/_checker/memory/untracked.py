"""Writes that autograd does not see, and raw collectives that have not finished."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.distributed import Work

from ..._core.axis_types import AxisType, I, P, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import diagnose, refusal
from ..._core.diagnostics.locations import Site
from ..._core.mesh_axis import MeshAxis, axis_label
from ..._core.tensor_type import Content, TensorType
from ..._runtime import memory
from ..._runtime.naming import quoted_name
from ..._runtime.scope import Scope, current_scope, fail
from ..._torch.frames import called_from, module_of, stack
from ..._torch.patching import while_checking
from ..._torch.private import Future, bindings, in_backward, next_node_number, node_number

_MARK: Final = "spmd_types.hidden_write"
# The last is the node that PyTorch adds for the collective itself.
_SCALINGS: Final = ("MulBackward", "DivBackward", "torch::autograd::WarnNotImplemented")

_unfinished: Final[weakref.WeakKeyDictionary[Any, list[tuple[memory.Memory, memory.Watch]]]] = (
    weakref.WeakKeyDictionary()
)


class HiddenWrite:
    """An in-place collective on a tensor that autograd tracks."""

    alive = 0
    """While there are none, backward need not look for them."""

    def __init__(self, op: str, name: str, axis: MeshAxis) -> None:
        self.op, self.name, self.axis, self.site = op, name, axis, Site.here()
        self.is_of_untyped_scalar, self._time = False, next_node_number()
        HiddenWrite.alive += 1

    def __del__(self) -> None:
        type(self).alive -= 1

    def on_read(self, operand: Tensor, results: list[Tensor]) -> None:
        for result in results:
            if operand.requires_grad and result.grad_fn is not None:
                result.grad_fn.metadata[_MARK] = self  # type: ignore[index]

    def is_only_scaled_to(self, node: Any) -> bool:
        """If `node` is the loss's, each rank still gets a multiple of its own loss's gradient."""
        while node_number(node) >= self._time:
            following = [each for each, _ in node.next_functions if each is not None]
            is_divisor = node.name().startswith("Div") and node.next_functions[0][0] is None
            if len(following) != 1 or is_divisor or not node.name().startswith(_SCALINGS):
                return False
            node = following[0]
        return True

    def refuse(self, scope: Scope) -> None:
        error = refusal(
            Code.HIDDEN_COLLECTIVE,
            f"backward flows through {self.name}, which `{self.op}` changed in place "
            "where autograd could not see it",
            notes=["the values are right, but backward lacks the matching collective"],
            help="use the differentiable form, such as x = spmd.all_reduce(x, axis, dst=I); "
            "to log a value, reduce x.detach().clone()",
            axis=self.axis,
            location=self.site and self.site.location(),
        )
        fail(scope, error)


class _WriteThroughAlias(HiddenWrite):
    """The same, on memory that a tracked tensor may share, as `x.data` does."""

    def __init__(self, op: str, axis: MeshAxis) -> None:
        super().__init__(op, "a tensor", axis)

    def on_read(self, operand: Tensor, results: list[Tensor]) -> None:
        node = (operand if operand._base is None else operand._base).grad_fn
        # Backward may start from a loss whose alias was reduced for logging.
        if node is not None and node_number(node) < self._time:
            super().on_read(operand, [result for result in results if result is not operand])


class UnrecordedChange(HiddenWrite):
    """A write through `.data` or `detach()`, or without grad, that changed a tracked type."""

    def __init__(self, name: str, axis: MeshAxis, was: AxisType, now: AxisType) -> None:
        super().__init__("a write", name, axis)
        self.was, self.now = was, now

    def refuse(self, scope: Scope) -> None:
        error = refusal(
            Code.HIDDEN_COLLECTIVE,
            f"backward flows through {self.name}, which was changed from {self.was!r} to "
            f"{self.now!r} on `{axis_label(self.axis)}` where autograd could not see it",
            notes=[
                f"its gradient would be {self.now.backward_type()!r}, but the ops that "
                f"computed it need one that is {self.was.backward_type()!r}"
            ],
            help="do not write to it through .data or detach(), or under no_grad; use an op or "
            "a collective that autograd records, such as x = spmd.all_reduce(x, axis, dst=I)",
            axis=self.axis,
            location=self.site and self.site.location(),
        )
        fail(scope, error)


# The gradient of the second fits the first.
_HARMLESS: Final = {(R, I), (I, R), (R, V), (V, P)}


def changes_gradient(before: TensorType | None, after: TensorType) -> MeshAxis | None:
    """An axis on which a tensor that was `before` cannot take the gradient of an `after`."""
    if before is None or before.content is not Content.DATA:
        return None
    pairs = ((axis, was, after.known(axis) or was) for axis, was in before.axes.items())
    return next(
        (a for a, was, now in pairs if was is not now and (was, now) not in _HARMLESS), None
    )


def unrecorded_change(tensor: Any) -> UnrecordedChange | None:
    for before, after in memory.unrecorded_writes(tensor):
        if (axis := changes_gradient(before, after)) is not None:
            name = quoted_name(tensor, "a tensor")
            return UnrecordedChange(name, axis, before.axes[axis], after.axes[axis])
    return None


def note_reads(operands: Sequence[Any], results: Sequence[Tensor]) -> None:
    """Have backward refuse to pass from `results` to an operand that was changed unrecorded."""
    for operand in operands:
        if (change := unrecorded_change(operand)) is not None:
            change.on_read(operand, list(results))


def _watch(tensor: Tensor, on_read: Any) -> list[tuple[memory.Memory, memory.Watch]]:
    found = memory.memory_of(tensor, create=True)
    if found is None:
        return []
    watch = memory.Watch(memory.region_of(tensor), on_read)
    found.watches.append(watch)
    found.track()
    return [(found, watch)]


def note_hidden_write(tensor: Tensor, op: str, axis: MeshAxis, before: TensorType | None) -> None:
    if tensor.requires_grad:
        if not memory.is_leaf(tensor if tensor._base is None else tensor._base):
            write = HiddenWrite(op, quoted_name(tensor, "a tensor"), axis)
            write.is_of_untyped_scalar = tensor.numel() == 1 and not (
                before and before.certain().axes
            )
            _watch(tensor, write.on_read)
        return
    found = memory.memory_of(tensor)
    # Memory has a log if it has aliases, and a write has changed its type.
    if found is not None and found.log and not (found.holds_gradient or found.parameters):
        region = memory.region_of(tensor)
        found.watches[:] = [
            watch
            for watch in found.watches
            if not (watch.region == region and _is_through_alias(watch))
        ]
        _watch(tensor, _WriteThroughAlias(op, axis).on_read)


def _is_through_alias(watch: memory.Watch) -> bool:
    return isinstance(getattr(watch.on_read, "__self__", None), _WriteThroughAlias)


def hidden_write_behind(node: Any) -> HiddenWrite | None:
    """The hidden write whose result the op of `node` read."""
    write: HiddenWrite | None = node.metadata.get(_MARK)
    return write


class _Device:
    waits = 0
    """How often the program has waited for the whole device, and so for all of NCCL's calls."""


def note_unfinished(work: Any, tensors: Sequence[Tensor], op: str, scope: Scope) -> None:
    """Warn if `tensors` are read before `work` has been waited for."""
    site, findings = Site.here(), scope.session and scope.session.findings
    watches: list[tuple[memory.Memory, memory.Watch]] = []
    waits_before = _Device.waits

    def on_read(operand: Tensor, results: list[Tensor]) -> None:
        _stop(watches)
        if _Device.waits != waits_before:
            return
        session = current_scope().session
        # Between two blocks, a wait would have gone unseen.
        if session is not None and session.findings is findings:
            warning = diagnose(
                Code.READ_BEFORE_WAIT,
                f"{quoted_name(operand, 'a tensor')} is used before the asynchronous `{op}` "
                "that writes it has been waited for",
                notes=[f"it was started at {site.location()}"] if site else [],
                help="call wait() on the handle that it returned, first",
            )
            session.warn(warning)

    for tensor in tensors:
        watches += _watch(tensor, on_read)
    _unfinished.setdefault(work, []).extend(watches)
    _watch_waits()


# The audit and `verify` put their own patches over this one, so it cannot be made later.
@while_checking.wrap(Work, "wait")
def _finish(original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    note_finished(work)
    return original(work, *args, **kwargs)


@functools.cache
def _watch_waits() -> None:
    """Programs that start no asynchronous collective do not pay for this."""

    def poll(original: Callable[..., Any], work: Any) -> Any:
        is_done = original(work)
        if is_done and not _is_our_own_call():
            note_finished(work)
        return is_done

    def hand_on(original: Callable[..., Any], work: Any) -> Any:
        future = original(work)
        if in_backward() or called_from("torch.distributed"):  # DDP's reducer waits out of sight.
            note_finished(work)
        elif work in _unfinished:
            _unfinished.setdefault(future, []).extend(_unfinished[work])
        return future

    def finish_all(original: Callable[..., Any], futures: Any) -> Any:
        for future in futures:
            note_finished(future)
        return original(futures)

    def finish_on_device(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _Device.waits += 1
        return original(*args, **kwargs)

    # What a callback reads is ready. Whether anyone waits for the callback is not followed.
    waits = ("wait", "block_current_stream", "synchronize", "then", "add_done_callback")
    wrappers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(waits, _finish),
        "get_future": hand_on,
    }
    wrappers |= {"is_completed": poll, "done": poll}
    for kind in (Work, *Work.__subclasses__(), Future):
        for name, wrapper in wrappers.items():
            if name in vars(kind) and (kind, name) != (Work, "wait"):
                while_checking.wrap(kind, name)(wrapper)
    while_checking.wrap(bindings, "_collect_all")(finish_all)
    for module in (torch.cuda, torch.accelerator):
        while_checking.wrap(module, "synchronize")(finish_on_device)


def _is_our_own_call() -> bool:
    """The audit polls every handle, which tells the program nothing."""
    callers = (frame for frame in stack() if module_of(frame) != __name__)
    return module_of(next(itertools.islice(callers, 1, None))).startswith("spmd_types._audit")


def note_finished(work: Any) -> None:
    if _unfinished:
        _stop(_unfinished.pop(work, []))


def _stop(watches: list[tuple[memory.Memory, memory.Watch]]) -> None:
    for found, watch in watches:
        found.watches[:] = [other for other in found.watches if other is not watch]
    watches.clear()
