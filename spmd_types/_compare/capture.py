"""Running a step on one rank, and keeping what it computed, in the order that it did."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import keystr, tree_flatten_with_path

from .._checker import typecheck
from .._checker.modules import ModuleTree, paths_in
from .._core.tensor_type import UNKNOWN
from .._launch.worker import seed_generators
from .._runtime.control import no_typecheck
from .._runtime.memory import type_of
from .._runtime.mesh.current import current_mesh_names
from .._runtime.tags import clear_tags, is_dtensor
from .._torch.private import in_backward
from .assembly import RankValue


class CaptureKind(enum.Enum):
    """What was recorded. The value words it."""

    PARAMETER = "the initial value of {}"
    OUTPUT = "the output of {}"
    RESULT = "the step's {}"
    GRADIENT = "the gradient of {}"


class CaptureKey(NamedTuple):
    """Names a tensor in the same way on every rank and in the reference."""

    kind: CaptureKind
    name: str
    path: str = ""
    call: int = 1
    calls: int = 1
    """Outputs are comparable only if both sides call the module equally often."""

    def __str__(self) -> str:
        text = self.kind.value.format(f"`{self.name}`" if self.name else "the model")
        text += f" at {self.path}" if self.path else ""
        return f"{text} (call {self.call} of {self.calls})" if self.calls > 1 else text


Record = dict[CaptureKey, RankValue]


def record(
    mesh: DeviceMesh, step: Callable[..., Any], args: tuple[Any, ...], local: bool | None
) -> Record:
    """Run `step`: unchecked if `local` is None, as a reference is."""
    seed_generators(0)
    recorder = _StepCapture(local)
    # Not an observer's events: a reference runs with no checker, and an output is wanted as
    # `forward` returned it, before the module's own hooks have made a DTensor local.
    with (
        register_module_forward_pre_hook(recorder.before_forward),
        register_module_forward_hook(recorder.after_forward),
        register_optimizer_step_pre_hook(recorder.before_update),
        recorder.checking(),
    ):
        return recorder.finish(step(mesh, *args))


class _StepCapture:
    def __init__(self, local: bool | None) -> None:
        self._local = local
        self._axes = current_mesh_names() or {}
        self._started: dict[nn.Module, None] = {}
        self._outputs: list[tuple[nn.Module, dict[str, RankValue]]] = []
        self._initial: dict[tuple[nn.Module, str], RankValue] = {}
        self._gradients: dict[torch.Tensor, RankValue] = {}

    def checking(self) -> contextlib.AbstractContextManager[Any]:
        if self._local is None:
            return contextlib.nullcontext()
        return typecheck("permissive", local=self._local)

    def before_forward(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and module not in self._started:
            self._started[module] = None
            for name, parameter in module.named_parameters(recurse=False):
                if not nn.parameter.is_lazy(parameter):
                    self._initial[module, name] = self._piece(parameter)

    def after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        # In backward it is being recomputed.
        if not (torch.compiler.is_compiling() or in_backward()):
            tensors = {path: x for path, x in _leaves(output) if isinstance(x, torch.Tensor)}
            self._outputs.append((module, {path: self._piece(x) for path, x in tensors.items()}))

    def before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._keep_gradient(parameter)

    def _keep_gradient(self, parameter: torch.Tensor) -> None:
        with self.checking():  # Lifts any pause, in which `.grad` would not be given its type.
            gradient = parameter.grad
        if gradient is None or parameter in self._gradients:
            return
        piece = self._piece(gradient)
        if not is_dtensor(parameter) and gradient.shape == parameter.shape:
            # A gradient that has lost its spec is still laid out as its parameter is.
            shards = RankValue.of(piece.value, type_of(parameter) or UNKNOWN, self._axes).shards
            shards = {axis: dim for axis, dim in shards.items() if axis not in piece.types}
            piece = dataclasses.replace(piece, shards=shards | piece.shards)
        self._gradients[parameter] = piece

    def _piece(self, tensor: Any) -> RankValue:
        with no_typecheck(), torch.no_grad():
            typ = None if is_dtensor(tensor) else type_of(tensor)
            plain = tensor.full_tensor() if is_dtensor(tensor) else tensor
            value = plain.detach().to_dense().cpu().clone()
        clear_tags(value)
        return RankValue.of(value, typ or UNKNOWN, self._axes)

    def finish(self, result: Any) -> Record:
        names = _module_names(list(self._started))
        kept: Record = {}
        for (module, name), piece in self._initial.items():
            kept[CaptureKey(CaptureKind.PARAMETER, _join(names[module], name))] = piece
        # A wrapper has the name of what it wraps, whose outputs stand for both.
        named = {name: module for module, name in names.items()}
        calls = collections.Counter(module for module, _ in self._outputs)
        so_far: collections.Counter[nn.Module] = collections.Counter()
        for module, pieces in self._outputs:
            so_far[module] += 1
            for path, piece in pieces.items() if named.get(names[module]) is module else ():
                kept[
                    CaptureKey(
                        CaptureKind.OUTPUT, names[module], path, so_far[module], calls[module]
                    )
                ] = piece
        for path, leaf in _leaves(result):
            if isinstance(leaf, int | float):
                leaf = torch.tensor(leaf, dtype=torch.float32 if isinstance(leaf, float) else None)
            if isinstance(leaf, torch.Tensor):
                kept[CaptureKey(CaptureKind.RESULT, f"result{path}")] = self._piece(leaf)
            elif leaf is not None:
                raise TypeError(
                    "a step returns tensors and numbers, in any containers; "
                    f"`result{path}` is a {type(leaf).__name__}"
                )
        for module in dict.fromkeys([*reversed(self._started), *names]):
            for name, parameter in module.named_parameters(recurse=False):
                self._keep_gradient(parameter)
                if parameter in self._gradients:
                    kept[CaptureKey(CaptureKind.GRADIENT, _join(names[module], name))] = (
                        self._gradients[parameter]
                    )
        return kept


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                yield from _leaves(
                    getattr(leaf, field.name), f"{prefix}{keystr(path)}.{field.name}"
                )
        else:
            yield prefix + keystr(path), leaf


def _module_names(called: list[nn.Module]) -> dict[nn.Module, str]:
    """Paths from the outermost modules. If several of those have parameters, they are numbered."""
    tree = ModuleTree()
    for module in called:
        if module not in tree:
            tree.add(module)
    roots = tree.roots
    models = [root for root in roots if next(root.parameters(), None) is not None]
    names: dict[nn.Module, str] = {}
    for root in roots:
        prefix = type(root).__name__
        if root in models:
            prefix = f"#{models.index(root) + 1}" if len(models) > 1 else ""
        for path, module in paths_in(root):
            names.setdefault(module, _join(prefix, path))
    return names


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))
