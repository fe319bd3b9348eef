"""What recording and applying share, so that both give a tensor the same name."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.utils.weak import WeakIdKeyDictionary

from .._checker.events import Observer
from .._checker.mode import unchecked
from .._checker.session import session_of
from .._core.axis_types import R, V
from .._core.mesh_axis import MeshAxis
from .._core.tensor_type import TensorType
from .._runtime import memory
from .._runtime.control import is_checking
from .._runtime.naming import running_modules
from .._runtime.scope import Phase, Scope, current_scope
from .._runtime.tags import TYPE, is_dtensor, is_stated, own_type
from .._torch.patching import while_checking
from .._torch.private import in_backward
from .groups import Groups
from .names import argument_names, map_tensors, pattern_of, qualified, unwrapped

PROFILED: Final = "typed by the profile"

_Kind = TypeVar("_Kind", bound="Watcher")


class Place(NamedTuple):
    """Where a module or a tensor is, in the outermost module that holds it."""

    owner: str
    """The class of that module."""
    copy: int
    """Which of the class's instances it is."""
    name: str
    pattern: str


class _Running(threading.local):
    modules = 0


class Watcher(Observer):
    def __init__(self) -> None:
        self.groups = Groups()
        self._places: Any = WeakIdKeyDictionary()
        self._copies: collections.Counter[str] = collections.Counter()
        self._running = _Running()
        self._excused: list[tuple[Tensor, TensorType]] = []

    def on_model(self, scope: Scope, root: nn.Module) -> None:
        """The program is about to call `root`, or a part of it."""

    def on_optimizer(self, scope: Scope) -> None:
        """The program has given parameters to an optimizer."""

    def on_input(self, scope: Scope, place: Place, tensor: Tensor) -> Tensor:
        """Returns what the module is given instead."""
        return tensor

    def state_of(self, root: nn.Module) -> Iterator[tuple[str, Place, Tensor]]:
        """Each parameter and buffer, with its section of the profile."""
        place: Place = self._places[root][1]
        sections = {"parameters": root.named_parameters(), "buffers": root.named_buffers()}
        for section, tensors in sections.items():
            for name, tensor in tensors:
                if not (is_dtensor(tensor) or nn.parameter.is_lazy(tensor)):
                    yield section, place._replace(name=name, pattern=pattern_of(root, name)), tensor

    def call_module(self, scope: Scope, run: Callable[..., Any], module: Any, *call: Any) -> Any:
        args, kwargs = call
        with unchecked(scope):
            is_outermost = not self._running.modules or module not in self._places
            root, place = self._locate(module)
            if is_outermost:
                self.on_model(scope, root)

            def given(name: str, tensor: Tensor) -> Tensor:
                at = place._replace(pattern=f"{place.pattern}({name})")
                return tensor if is_dtensor(tensor) else self.on_input(scope, at, tensor)

            # Inner modules without parameters, such as activations, are used with any type.
            if is_outermost or any(each is not None for each in module._parameters.values()):
                names = argument_names(module, len(args))
                args = [map_tensors(x, name, given) for name, x in zip(names, args, strict=True)]
                kwargs = {name: map_tensors(x, name, given) for name, x in kwargs.items()}
        self._running.modules += 1
        try:
            return run(module, *args, **kwargs)
        finally:
            self._running.modules -= 1

    def _locate(self, module: nn.Module) -> tuple[nn.Module, Place]:
        if module not in self._places or self._places[module][0]() is None:
            # The program may have called a method of the model other than `__call__`.
            outer = map(unwrapped, running_modules())
            root = next((m for m in outer if any(part is module for part in m.modules())), module)
            known = self._places.get(root)
            owner = qualified(type(root))
            if known is None:
                self._copies[owner] += 1
            copy = self._copies[owner] if known is None else known[1].copy
            for name, part in root.named_modules():
                place = Place(owner, copy, name, pattern_of(root, name))
                self._places[part] = weakref.ref(root), place
        reference, place = self._places[module]
        return reference(), place

    def excuse_loss(self, scope: Scope, loss: Tensor, axes: Sequence[MeshAxis]) -> None:
        """Let each rank of `axes` start backward from its own loss, even if they are all equal."""
        session_of(scope).reduced_axes.update(axes)
        typ = own_type(loss)
        if typ is not None and (equal := [axis for axis in axes if typ.axes.get(axis) is R]):
            self._excused.append((loss, typ))
            setattr(loss, TYPE, typ.with_axes(dict.fromkeys(equal, V)))

    def after_backward(self, roots: Sequence[Any]) -> None:
        while self._excused and not in_backward():
            loss, typ = self._excused.pop()
            setattr(loss, TYPE, typ)


def losses_among(roots: Sequence[Any]) -> list[Tensor]:
    tensors = [root for root in roots if isinstance(root, Tensor) and not is_dtensor(root)]
    return [] if in_backward() else [tensor for tensor in tensors if tensor.numel() == 1]


def stated_axes(tensor: Tensor) -> frozenset[MeshAxis]:
    """The axes on which the program has annotated this very tensor."""
    typ = memory.type_of(tensor)
    if typ is None or not is_stated(tensor):
        return frozenset()
    return frozenset(typ.certain().axes)


def watcher_in(scope: Scope, kind: type[_Kind]) -> _Kind | None:
    """The innermost block's."""
    observers = () if scope.session is None else session_of(scope).observers
    return next((each for each in reversed(observers) if isinstance(each, kind)), None)


@while_checking.wrap(nn.Module, "_call_impl")
def _call_module(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(module, *args, **kwargs)
    scope = current_scope()
    watcher = watcher_in(scope, Watcher)
    is_watched = is_checking(scope) and scope.phase is not Phase.DECLARATION
    if watcher is None or not is_watched or unwrapped(module) is not module:
        return original(module, *args, **kwargs)
    return watcher.call_module(scope, original, module, args, kwargs)


@while_checking.wrap(torch.optim.Optimizer, "add_param_group")
def _add_parameters(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    scope = current_scope()
    if is_checking(scope) and (watcher := watcher_in(scope, Watcher)):
        with unchecked(scope):
            watcher.on_optimizer(scope)


@while_checking.wrap(distributed_c10d, "_new_group_with_tag")
def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    group = original(*args, **kwargs)
    if watcher := watcher_in(current_scope(), Watcher):
        watcher.groups.made(group, kwargs.get("group_desc"))
    return group
