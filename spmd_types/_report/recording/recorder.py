"""The observer that records a run."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor

from ..._checker.events import Collective, ModuleCall, Observer
from ..._checker.session import session_of
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.findings import Findings
from ..._core.mesh import Mesh
from ..._core.rules.moves import Move
from ..._core.tensor_type import TensorType
from ..._runtime.scope import current_scope
from ..._torch.arguments import tensors_in
from ..._torch.patching import while_checking
from ..._torch.private import in_backward
from ..._torch.streams import wait_for
from ..records import (
    MOST_EVENTS,
    MOST_STEPS,
    Call,
    Module,
    Recording,
    StepPhase,
    TimelineEvent,
    Use,
    finding_key,
)
from . import costs
from .allocations import Allocations
from .call_stacks import CallStacks
from .collectives import Collectives, is_collective
from .dispatch import Kernels
from .modules import Modules
from .progress import Progress
from .tensors import TensorLabels
from .waste import Waste

_USES: Final = {StepPhase.FORWARD: Use.ACTIVATION, StepPhase.BACKWARD: Use.BACKWARD}


class ReportRecorder(Observer):
    inherits = False
    """Whether the program may have made tensors before recording began."""

    def __init__(self) -> None:
        self._events: list[TimelineEvent] = []
        self._values, self._calls, self._progress = TensorLabels(), CallStacks(), Progress()
        self._allocations = Allocations(self._events)
        self._modules = Modules(self._values, self._allocations)
        self._collectives = Collectives()
        self._waste = Waste(self._allocations, self._events)
        self._kernels = Kernels(self._run)
        self._work: collections.Counter[str] = collections.Counter()
        self._mesh: Mesh | None = None
        self._moved = ""
        """The input of the running move, as it was before."""
        self._is_cut = False
        self._found_in: dict[object, Module] = {}
        self.findings = Findings()

    def result(self) -> Recording:
        device = max(self._work, key=self._work.__getitem__, default="cpu")
        names = self._mesh.names if self._mesh else {}
        return Recording(
            self._events,
            self._allocations.changes_on(device),
            self._modules.all,
            {str.__str__(name): axis.size() for name, axis in names.items()},
            device,
            min(self._progress.completed, MOST_STEPS),
            self._is_cut,
            self.findings._stage,
            self._found_in,
            dict(self.findings._unverified_ops),
        )

    result_so_far = result

    def on_finding(self, diagnostic: Diagnostic) -> None:
        if (module := self._modules.current) is not None:
            self._found_in.setdefault(finding_key(diagnostic), module)

    def on_enter(self) -> None:
        self.findings = session_of(current_scope()).findings
        self._kernels.install()

    def on_exit(self, error: BaseException | None) -> None:
        self._kernels.remove()
        self._allocations.stop()
        # After a failure, what would have read a tensor next is not known.
        for hint in self._waste.hints() if error is None else ():
            self.findings._add(hint)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits, communicates = costs.traits_of(func), is_collective(func)
        inputs = tensors_in((*args, *kwargs.values()))
        is_work = communicates or not traits.is_free
        is_traced = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if is_work and is_traced:
            self._progress.computes()
        if self._is_cut or (is_work and not self._has_room()):
            return func(*args, **kwargs)
        # Reading the stack is slow, and most views need none.
        call = self._call(communicates) if is_work or is_traced else None
        self._see_inputs(inputs, call, is_old=self.inherits and traits.name != "lift_fresh")
        read = list(map(self._allocations.of, inputs)) if is_work and traits.reads else []
        self._waste.read(read)
        self._collectives.used(() if communicates else read)
        start = time.perf_counter()
        result = func(*args, **kwargs)
        outputs = tensors_in((result,))
        if is_work and not communicates:
            outputs = outputs or costs.written_by(traits, args, kwargs)
            for each in outputs[:1]:
                wait_for(each.device)
        end = time.perf_counter()
        self._see(outputs, call)
        if traits.name == "wait_tensor":
            self._collectives.used(map(self._allocations.of, inputs))
        if call is None or not is_work:
            return result
        event = TimelineEvent(
            traits.name, self._progress.phase, self._progress.step(), call, start, end
        )
        if communicates:
            self._add_collective(event, func, args, kwargs, outputs)
        else:
            event.flops = costs.flops_of(func, traits.name, args, kwargs, result)
            event.nbytes = costs.bytes_moved(traits, inputs, outputs)
            self._add_kernel(event, inputs, outputs)
            self._waste.computed(outputs, read)
        return result

    def _call(self, is_collective: bool = False) -> Call:
        return self._calls.current(self._modules.current, is_collective=is_collective)

    def _has_room(self) -> bool:
        if self._progress.step() > MOST_STEPS or len(self._events) >= MOST_EVENTS:
            self._is_cut = True
            self._allocations.stop()
        return not self._is_cut

    def _see_inputs(self, inputs: Sequence[Tensor], call: Call | None, *, is_old: bool) -> None:
        for storage in self._allocations.news_among(inputs) if is_old else ():
            self._waste.inherited(self._allocations.inherit(storage))
        self._see(inputs, call)

    def _see(self, tensors: Sequence[Tensor], call: Call | None) -> None:
        for storage in self._allocations.news_among(tensors):
            self.allocated(storage, call)

    def allocated(self, storage: torch.UntypedStorage, call: Call | None = None) -> None:
        use = _USES.get(self._progress.phase, Use.OTHER)
        self._allocations.add(storage, call or self._call(), use)

    def _add_kernel(
        self, event: TimelineEvent, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if event.flops:
            event.precision = costs.precision_of(event.name, inputs)
        if outputs:
            event.layout = self._values.layout(outputs[0])
            self._work[outputs[0].device.type] += event.nbytes if event.step else 0
        self._events.append(event)

    def _add_collective(
        self, event: TimelineEvent, func: Any, args: Any, kwargs: Any, out: Any
    ) -> None:
        if transfer := self._collectives.read(func, args, kwargs, out):
            event.name, event.group, buffers = transfer
            event.nbytes = costs.size_of(buffers)
            event.layout = self._values.layout(buffers[0]) if buffers else ""
            event.layout = f"{len(buffers)} x {event.layout}" if len(buffers) > 1 else event.layout
            self._events.append(event)
            allocations = map(self._allocations.of, (*buffers, *out))
            self._collectives.issued(event, allocations, {each.device for each in buffers})

    def on_op(self, name: str, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        if not self._is_cut:
            self._note_mesh()
            made = self._values.text((), outputs)
            gradient = f"backward of {name}, which gave {made}" if torch.is_grad_enabled() else ""
            self._calls.end(self._values.text(operands, outputs), gradient)

    def on_declare(self, tensor: Tensor, before: TensorType | None) -> None:
        self._waste.stated([tensor])
        self._note_mesh()

    def _note_mesh(self) -> None:
        if self._mesh is None or not self._mesh.names:
            self._mesh = current_scope().mesh

    def before_move(self, move: Move, x: Tensor) -> None:
        if not self._is_cut:
            if x.requires_grad and torch.is_grad_enabled():
                self._progress.computes()
            self._calls.begin()
            self._waste.before_move(move, x)
            self._moved = self._values.text([x])

    def after_move(self, move: Move, x: Tensor, result: Tensor) -> None:
        if not self._is_cut:
            self._waste.after_move(move, result)
            types = f"{self._moved} → {self._values.of(result)}"
            gradients = (self._values.of_gradient(each) for each in (result, x))
            self._calls.end(types, " → ".join(map(str, gradients)), is_move=True)

    def before_collective(self, collective: Collective) -> None:
        self._collectives.call_starts()
        if collective.checked:
            self._calls.begin()

    def after_collective(self, collective: Collective, result: Any) -> None:
        if not self._is_cut:
            self._collectives.call_ends(result)
            self._waste.after_collective(collective)
            if collective.checked:
                self._calls.end(self._values.text(collective.inputs or collective.outputs))

    def around_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        return self._calls.run_backward(run)

    def after_backward(self, roots: Sequence[Any]) -> None:
        self._progress.backward_ends()
        if not (self._is_cut or in_backward()):
            self._modules.read_gradients("after_backward")

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._progress.update_starts()
        if not (self._is_cut or in_backward()):
            self._modules.read_gradients("at_step")

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_cut:
            return
        self._progress.update_ends()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._allocations.mark(parameter, Use.PARAMETER)
                self._allocations.mark(parameter.grad, Use.GRADIENT)
                state = optimizer.state.get(parameter)
                for each in state.values() if isinstance(state, dict) else ():
                    self._allocations.mark(each, Use.STATE)

    def before_module(self, call: ModuleCall) -> None:
        if not self._is_cut:
            self._progress.computes()
            self._modules.enter(call)

    def after_module(self, call: ModuleCall) -> None:
        self._modules.leave(call)


def _recorders() -> list[ReportRecorder]:
    if torch.compiler.is_compiling() or (scope := current_scope()).session is None:
        return []
    observers = session_of(scope).observers
    return [each for each in observers if isinstance(each, ReportRecorder) and not each._is_cut]


@while_checking.wrap(torch.UntypedStorage, "resize_")
def _resize(original: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
    """FSDP frees and refills storages without the dispatcher."""
    result = original(storage, *args, **kwargs)
    for recorder in _recorders():
        recorder.allocated(storage)
    return result


@while_checking.wrap(dist.Work, "wait")
def _wait(original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(work, *args, **kwargs)
    for recorder in _recorders():
        recorder._collectives.waited_for(work)
    return result
