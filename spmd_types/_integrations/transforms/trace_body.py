"""Running the body of a higher-order op for its types alone.

It runs on fake tensors, so a branch that would not be taken computes nothing, draws no random
numbers and sends nothing. Tensors that it captures are the real ones, with their own types.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..._core.diagnostics.locations import Site
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.moves import Move
from ..._core.rules.transitions import TRANSITIONS, letter
from ..._core.tensor_type import TensorType
from ..._torch.arguments import tensors_in
from ..._torch.functorch import requires_grad, unwrapped
from ..._torch.private import FAKE_MODE, get_dispatch_mode, saved_tensors_hooks
from .. import sdk
from ..sdk import Scope
from .mapped_dims import MappedDim

_LOCAL_MOVES = ("convert", "reinterpret")


class Exchange(NamedTuple):
    """A call that all the ranks of `axis` must make together."""

    name: str
    axis: MeshAxis
    site: Site | None


class BodyEffects(sdk.Observer):
    """What a body does besides computing its results."""

    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.written: dict[int, Tensor] = {}
        """The real tensors that it writes to."""
        self.nodes: list[tuple[Any, Sequence[Any]]] = []
        """The nodes of its autograd Functions, with their outputs."""

    def before_move(self, move: Move, x: Tensor) -> None:
        if move.op not in _LOCAL_MOVES:
            self._exchange(f"`{move.op}`", move.axis)
        elif torch.is_grad_enabled() and requires_grad(x):
            row = TRANSITIONS.get((move.op, letter(move.src), letter(move.dst)))
            if row is not None and row.backward not in _LOCAL_MOVES:
                self._exchange(f"the `{row.backward}` in the backward of `{move.op}`", move.axis)

    def before_collective(self, collective: sdk.Collective) -> None:
        if collective.kind not in ("send", "recv"):
            self._exchange(f"`{collective.kind}`", sdk.axis_of_group(collective.group))

    def _exchange(self, name: str, axis: MeshAxis) -> None:
        self.exchanges.append(Exchange(name, axis, Site.here()))

    def on_op(self, name: str, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self.on_function(object, operands, tuple(outputs))

    def on_function(self, cls: type, args: Sequence[Any], result: Any) -> None:
        outputs = result if isinstance(result, tuple) else (result,)
        nodes = [x.grad_fn for x in outputs if isinstance(x, FakeTensor) and x.grad_fn]
        if nodes and isinstance(nodes[0], torch.autograd.function.BackwardCFunction):
            self.nodes.append((nodes[0], outputs))


class _RealWrites(TorchFunctionMode):
    """Sees writes to real tensors. It is below the checker's mode, which has checked them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in sdk.written_by(func, args, kwargs):
            base = target if target._base is None else target._base
            if not isinstance(unwrapped(base), FakeTensor):
                self._note(base, tensors_in((args, kwargs)))
        return func(*args, **kwargs)

    def _note(self, target: Tensor, operands: Sequence[Tensor]) -> None:
        if torch.is_grad_enabled() and any(map(requires_grad, operands)):
            raise RuntimeError("tracing a body must not change the history of a real tensor")
        for effects in sdk.observers_in(sdk.current_scope(), BodyEffects):
            effects.written[id(target)] = target


def is_tracing_body(scope: Scope) -> bool:
    return bool(sdk.observers_in(scope, BodyEffects))


@contextlib.contextmanager
def tracing_body(scope: Scope) -> Iterator[BodyEffects]:
    """Inside, the current scope is the trace's, and the mode is as it was."""
    effects = BodyEffects()
    with contextlib.ExitStack() as stack:
        if not is_tracing_body(scope):
            stack.callback(random.setstate, random.getstate())
            stack.enter_context(_faking())
        # Other observers follow what really runs.
        stack.enter_context(sdk.observing(scope, effects, keeping=(BodyEffects, MappedDim)))
        yield effects
        check_backwards(effects)


@contextlib.contextmanager
def _faking() -> Iterator[None]:
    active = get_dispatch_mode(FAKE_MODE)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(
            active or FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        )
        # Autocast would keep the fake casts of real weights, and use them afterwards.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(_RealWrites())
        # Activation checkpointing counts the tensors that are saved.
        if saved_tensors_hooks(True) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
        yield


def _same(tensor: Tensor) -> Tensor:
    return tensor


def stand_in(
    like: Tensor,
    typ: TensorType | None,
    shape: Sequence[int] | None = None,
    *,
    tracked: bool | None = None,
) -> Tensor:
    """A fake tensor of type `typ`. Autograd tracks it if it does `like`, unless `tracked` says."""
    tracked = requires_grad(like) if tracked is None else tracked
    size = like.shape if shape is None else shape
    tensor = torch.empty(size, dtype=like.dtype, device=like.device, requires_grad=tracked)
    if tracked:
        tensor = tensor.clone()  # A leaf would be taken for a parameter.
    if typ is not None:
        sdk.stamp(tensor, typ)
    return tensor


def check_backwards(effects: BodyEffects) -> None:
    """Check the `backward` of each Function, which the real run traces into a graph unseen."""
    while effects.nodes:
        sdk.check_backward_now(*effects.nodes.pop())
