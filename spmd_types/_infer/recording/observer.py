"""The observer that traces a rank: its updates, buffers and groups."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._checker.events import ModuleCall, Observer
from ..._checker.modules import ModuleTree, paths_in
from ..._checker.session import session_of
from ..._core.axis_types import I, P, R
from ..._core.mesh_axis import axis_name
from ..._core.rules.moves import Move
from ..._runtime.mesh.axes import ranks_along
from ..._runtime.scope import current_scope
from ..._runtime.tags import is_dtensor
from ..._script.undeclared import is_declared_by_program
from ..._torch.frames import own_code_location
from ..._torch.patching import Original, Patches
from ..._verify.recording.weights import largest_model_around
from .. import trace
from ..trace import Group, Trace, Use
from .functions import Functions
from .mode import TracingMode
from .numbers import Numbers
from .weights import Weights
from .writer import TraceWriter


class Tracer(Observer):
    """Unless `despite_types`, it stops at the script's first declaration."""

    def __init__(self, rank: int, *, despite_types: bool = False) -> None:
        self._writer, self._tree = TraceWriter(rank), ModuleTree()
        self._weights, self._numbers = Weights(self._writer, self._tree), Numbers(self._writer)
        self._mode = TracingMode(self._writer, self._weights, self._numbers)
        self._functions = Functions(self._writer, self._weights, self._mode)
        self._installed, self._traced = contextlib.ExitStack(), contextlib.ExitStack()
        self._groups: dict[Group, dist.ProcessGroup] = {}
        self._stepped: Optimizer | None = None
        self._probes = itertools.count()
        self._moves: list[int | None] = []
        self._steps_running, self._despite_types = 0, despite_types

    def result(self) -> Trace:
        return self._writer.trace

    def probe(self, tensors: Sequence[Tensor]) -> int | None:
        writer = self._writer
        with writer.aside():
            if writer.is_on:
                writer.add(
                    trace.Probe(number := next(self._probes), list(map(writer.span, tensors)))
                )
                return number
        return None

    def wants(self, event: str) -> bool:
        has_stopped = self._writer.trace.declares_types and not self._despite_types
        return not has_stopped and super().wants(event)

    def on_enter(self) -> None:
        patches = Patches()
        self._functions.patch(patches)
        patches.add(lambda: optimizer_module.register_optimizer_step_pre_hook(self._start).remove)
        patches.add(lambda: optimizer_module.register_optimizer_step_post_hook(self._end).remove)

        @patches.wrap(Optimizer, "__init__")
        def make(original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._weights.optimizers.add(optimizer)

        @patches.wrap(distributed_c10d, "_new_group_with_tag")
        def new_group(original: Original, *args: Any, **kwargs: Any) -> Any:
            group = original(*args, **kwargs)
            if isinstance(group, dist.ProcessGroup):
                self._groups.setdefault(tuple(dist.get_process_group_ranks(group)), group)
            return group

        @patches.wrap(ReduceLROnPlateau, "step")
        def set_rate(
            original: Original, scheduler: Any, metrics: Any, *args: Any, **kw: Any
        ) -> Any:
            with self._writer.aside():
                if isinstance(metrics, Tensor):
                    read = self._numbers.note_read(self._writer.span(metrics))
                    self._writer.add(trace.Dependence(Use.RATE, [read], read.site))
                else:
                    self._numbers.note_use(Use.RATE, metrics)
            return original(scheduler, metrics, *args, **kw)

        self._installed.enter_context(trace.fewer_collections(100_000))
        self._installed.enter_context(patches.applied())
        self._mode.install()
        self._traced.callback(self._mode.remove)
        self._installed.enter_context(self._traced)

    def on_exit(self, error: BaseException | None) -> None:
        if self._stepped is not None:  # The script was stopped before our hook could run.
            self._end(self._stepped, (), {})
        self._installed.close()
        if self._writer.is_on:
            names = {ranks: _name_of(ranks, group) for ranks, group in self._groups.items()}
            self._writer.trace.group_names = {k: name for k, name in names.items() if name}

    def on_declare(self, tensor: Tensor, before: object) -> None:
        own = self._writer.trace
        if not own.declares_types and is_declared_by_program():
            own.declares_types = True
            if not self._despite_types:
                self._writer.give_up("it has types of its own")
                self._traced.close()
                session_of(current_scope()).ask_again()

    def before_move(self, move: Move, x: Tensor) -> None:
        self.on_declare(x, None)
        self._moves.append(self._functions.start(move.op, [x], recounts=_recounts(move)))

    def after_move(self, move: Move, x: Tensor, result: Tensor) -> None:
        self._functions.finish(self._moves.pop(), [x], result)

    def around_function(self, cls: type, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        is_dtensors = cls.__module__.startswith("torch.distributed.tensor")
        call = self._functions.start(cls.__name__, args, is_dtensors=is_dtensors)
        with self._mode.inside_function():
            result = run()
        self._functions.finish(call, args, result)
        return result

    def before_module(self, call: ModuleCall) -> None:
        if self._writer.is_on and call.module not in self._tree:
            with self._writer.aside():
                model = largest_model_around(call.module)
                self._tree.add(model)
                self._weights.note_placements(model)
                kinds = {base.__name__ for x in model.modules() for base in type(x).mro()}
                is_sharded = not kinds.isdisjoint(("FSDPModule", "FullyShardedDataParallel"))
                wrappers = {"DDP": "DistributedDataParallel" in kinds, "FSDP": is_sharded}
                self._writer.trace.wrappers.update(filter(wrappers.get, wrappers))
                self._note_state([model])

    def _note_state(self, models: Iterable[nn.Module]) -> None:
        for path, module in (pair for model in models for pair in paths_in(model)):
            for name, x in (*module._buffers.items(), *module._parameters.items()):
                if x is not None and not (x.requires_grad or is_dtensor(x) or x.is_meta):
                    notes, span = self._writer.notes(x), self._writer.span(x)
                    notes.is_state, is_parameter = True, isinstance(x, nn.Parameter)
                    full = f"{path}.{name}".lstrip(".")
                    self._writer.add(trace.State(full, span, is_parameter, notes.written_at))

    def after_step(self, optimizer: Optimizer) -> None:
        self._stepped = optimizer if self._steps_running == 1 else None

    def _start(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._steps_running += 1
        self._note_step(optimizer, is_end=False)

    def _end(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._steps_running, self._stepped = self._steps_running - 1, None
        self._note_step(optimizer, is_end=True)

    def _note_step(self, optimizer: Optimizer, *, is_end: bool) -> None:
        writer, weights = self._writer, self._weights
        self._mode.in_step = self._steps_running > 0
        if not writer.is_on:
            return
        with writer.aside():
            tensors = (each for group in optimizer.param_groups for each in group["params"])
            held = [
                trace.Held(
                    weights.path_of(each),
                    weights.known(each),
                    None if each.grad is None else writer.span(each.grad),
                )
                for each in tensors
                if each.requires_grad or each.grad is not None
            ]
            if is_end:
                self._note_state(self._tree.roots)
            else:
                self._numbers.note_use(Use.CONDITION)
                self._numbers.note_rates()
            writer.add(trace.Step(is_end, held, own_code_location()))


def _recounts(move: Move) -> tuple[Group, int] | None:
    """These two make no collective, and their backward is not their forward's derivative."""
    power = (
        -1 if (move.src, move.dst) == (R, I) else (move.op, move.src, move.dst) == ("convert", I, P)
    )
    if not (power and dist.is_initialized()):
        return None
    return tuple(ranks_along(move.axis, dist.get_rank(), dist.get_world_size())), int(power)


def _name_of(ranks: Group, group: dist.ProcessGroup) -> str | None:
    """That of its axis, or else its description, or else of a variable that holds it."""
    if name := axis_name(list(ranks)):
        return name
    if group.group_desc not in ("", "undefined", "default_pg"):
        return str(group.group_desc)
    holders = (getattr(each, "__dict__", each) for each in gc.get_referrers(group))
    pairs = (pair for each in holders if isinstance(each, dict) for pair in list(each.items()))
    names = [str(key) for key, value in pairs if value is group and str(key).isidentifier()]
    return max(names, key=lambda each: (each not in ("group", "process_group"), each), default=None)
