"""The observer that tapes a rank."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._checker.events import ModuleCall, Observer
from ..._checker.modules import ModuleTree, paths_in
from ..._core.diagnostics.verdict import TURN_GRAPHS_OFF, Doubt
from ..._script.spawning import refuse_rpc
from ..._torch.arguments import tensors_in
from ..._torch.engine import wrap_run_backward
from ..._torch.frames import called_from
from ..._torch.patching import Original, Patches
from ..._torch.private import in_backward
from ..tape import ModuleEntry, Surroundings
from ..values import Stored
from .aftermath import AftermathWatch
from .functions import Functions
from .gradients import GradientWatch
from .mode import TapingMode
from .origins import Origins
from .routes import Routes
from .updates import Updates
from .weights import Weights, largest_model_around
from .widening import Widening
from .writer import TapeWriter, has_values, local_part

_LIBRARIES: Final = ("accelerate", "deepspeed", "lightning", "pytorch_lightning", "transformers")


@dataclass(frozen=True)
class Taping:
    """What each rank is to tape, and where."""

    folder: Path
    limit: int
    """In bytes, for each rank."""
    steps: int | None
    widens: bool = True
    keeps_modules: bool = False
    initial_weights: Mapping[str, Sequence[Stored]] = field(default_factory=dict)
    """Values to give to the parameters of these names before they are first used."""


class Taper(Observer):
    def __init__(self, taping: Taping) -> None:
        self._taping, self._tree = taping, ModuleTree()
        writer = self._writer = TapeWriter(taping.folder, int(os.environ["RANK"]), taping.limit)
        weights = self._weights = Weights(writer, self._tree)
        routes, gradients = Routes(writer, weights), GradientWatch(writer)
        origins = self._origins = Origins(writer, self._tree, keeps_draws=taping.keeps_modules)
        self._widening = Widening() if taping.widens else None
        aftermath = AftermathWatch(writer)
        self._mode = TapingMode(writer, routes, gradients, origins, aftermath, self._widening)
        self._functions = Functions(writer, routes, gradients)
        self._updates = Updates(
            writer,
            weights,
            routes,
            gradients,
            origins,
            aftermath,
            taping.steps,
            lambda x: self.show(x),
        )
        self._installed = contextlib.ExitStack()
        self._moves: list[Any] = []
        self._depth, self._looked_in = 0, -1
        self._declares_types = False
        self._noted: object = None

    def result(self) -> bool:
        """Whether it stopped the script. The tape is in the folder."""
        return self._updates.has_stopped

    def on_enter(self) -> None:
        patches = Patches()
        wrap_run_backward(patches, self._updates.run_backward)
        # Gloo makes some copies only when it is waited for. They are part of the collective.
        patches.wrap(dist.Work, "wait")(self._writer.call_untaped)
        self._functions.patch(patches)
        self._updates.patch(patches)
        refuse_rpc(patches)

        @patches.wrap(nn.parallel.DistributedDataParallel, "__init__")
        def wrap(original: Original, ddp: Any, *args: Any, **kwargs: Any) -> None:
            original(ddp, *args, **kwargs)
            self._weights.data_parallel[ddp] = tuple(
                dist.get_process_group_ranks(ddp.process_group)
            )
            self._weights.wrappers.add("DDP")

        self._installed.enter_context(patches.applied())
        self._mode.install()
        self._installed.callback(self._mode.remove)

    def on_exit(self, error: BaseException | None) -> None:
        self._installed.close()
        writer = self._writer
        if writer.is_active:
            with writer.aside():
                self._updates.script_ends()
        self._note_surroundings()
        writer.close()

    def before_capture(self) -> None:
        self.on_lost_sight(Doubt("a CUDA graph is captured", TURN_GRAPHS_OFF))

    def on_lost_sight(self, doubt: Doubt) -> None:
        self._updates.stop_if_done()
        self._writer.interrupt(doubt.reason, doubt.remedy)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._note_surroundings()

    def _note_surroundings(self) -> None:
        """As soon as they change, since the process may not live to `on_exit`."""
        widened = self._widening.dtypes if self._widening else ()
        seen = (
            frozenset(name for name in _LIBRARIES if name in sys.modules),
            frozenset(self._weights.wrappers),
            frozenset(str(dtype).removeprefix("torch.") for dtype in widened),
            self._declares_types,
        )
        if seen != self._noted:
            self._noted = seen
            self._writer.write([Surroundings(*seen)])

    def on_declare(self, tensor: Tensor, before: object) -> None:
        self._note_annotation()

    def _note_annotation(self) -> None:
        if not (
            self._declares_types or called_from("spmd_types._integrations") or called_from("torch")
        ):
            self._declares_types = True
            self._note_surroundings()

    def around_function(self, cls: type, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        return self._functions.run(cls, args, run)

    def around_forward(self, node: Any, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        return self._functions.run(node._forward_cls, args, run, node)

    def before_move(self, move: object, x: Tensor) -> None:
        self._note_annotation()
        self._moves.append(self._functions.start(None, [x]))

    def after_move(self, move: object, x: Tensor, result: Tensor) -> None:
        if started := self._moves.pop():
            self._functions.finish(started[0], started[1], result)

    def before_module(self, call: ModuleCall) -> None:
        self._depth += 1
        writer = self._writer
        if not writer.is_active or in_backward():
            return
        with writer.aside():
            is_new = call.module not in self._tree
            if is_new:
                self._meet(largest_model_around(call.module))
            if self._depth == 1 and (is_new or self._looked_in != writer.rounds):
                self._looked_in = writer.rounds
                self._origins.look_at_state(before_update=False)
            if self._depth == 1 and self._taping.keeps_modules and torch.is_grad_enabled():
                data = [x for x in tensors_in((call.args, call.kwargs)) if not x.requires_grad]
                writer.add(ModuleEntry("", self._keep(data), ()))

    def after_module(self, call: ModuleCall) -> None:
        self._depth = max(self._depth - 1, 0)
        writer = self._writer
        is_wanted = self._taping.keeps_modules and not writer.rounds and torch.is_grad_enabled()
        if is_wanted and writer.is_active and not in_backward() and call.module in self._tree:
            with writer.aside():
                outputs = [each for each in tensors_in(call.result) if each.requires_grad]
                writer.add(ModuleEntry(self._tree.path_of(call.module), (), self._keep(outputs)))

    def _keep(self, tensors: Sequence[Tensor]) -> list[Stored]:
        plain = map(local_part, tensors)
        return [self._writer.values.keep(each) for each in plain if has_values(each)]

    def _meet(self, model: nn.Module) -> None:
        self._tree.add(model)
        for path, module in paths_in(model):
            if any(
                each.__name__.startswith(("FSDP", "FullySharded")) for each in type(module).mro()
            ):
                self._weights.wrappers.add("FSDP")
            for name, parameter in module._parameters.items():
                shards = self._taping.initial_weights.get(f"{path}.{name}".lstrip("."))
                if shards and parameter is not None and not self._weights.known(parameter):
                    _assign(local_part(parameter).data, shards)


def _assign(weight: Tensor, shards: Sequence[Stored]) -> None:
    """The shards are joined along the dim on which they are smaller than the weight."""
    if not has_values(weight) or any(len(each.shape) != weight.ndim for each in shards):
        return
    dims = [dim for dim, size in enumerate(weight.shape) if size != shards[0].shape[dim]]
    values = [each.load() for each in shards]
    whole = torch.cat(values, dims[0]) if len(dims) == 1 else values[0]
    if whole.shape == weight.shape:
        weight.copy_(whole)
