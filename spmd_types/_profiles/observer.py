"""What recording and applying share, so that both give a tensor the same name."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._checker.events import ModuleCall, Observer
from .._checker.mode import unchecked
from .._checker.modules import ModuleTree, model_around
from .._checker.session import session_of
from .._core.axis_types import R, V
from .._core.mesh_axis import MeshAxis
from .._core.tensor_type import TensorType
from .._runtime import memory
from .._runtime.control import is_checking
from .._runtime.scope import Phase, Scope, current_scope
from .._runtime.tags import TYPE, is_dtensor, is_stated, own_type
from .._torch.fsdp import is_fsdp_unit
from .._torch.patching import while_checking
from .._torch.private import in_backward
from .groups import Groups, RunningStage, running_stage
from .names import argument_names, map_tensors
from .wrappers import NAMING, Naming, has_own_parameters, unit_parameters

PROFILED: Final = "typed by the profile"

_Kind = TypeVar("_Kind", bound=Observer)


class Place(NamedTuple):
    """Where a module or a tensor is, in the outermost module that holds it."""

    owner: str
    """The class of that module."""
    copy: int
    """Which of the class's instances it is."""
    name: str
    pattern: str
    stage: RunningStage | None = None


State: TypeAlias = tuple[str, Place, Tensor]
"""A parameter or a buffer, with its section of the profile."""


class _WatchedCalls(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[ModuleCall, RemovableHandle | None]] = []


class ProfileObserver(Observer):
    def __init__(self) -> None:
        self.groups = Groups()
        self._modules = ModuleTree()
        self._places: Any = WeakIdKeyDictionary()
        self._namings: Any = WeakIdKeyDictionary()
        self._units: Any = WeakIdKeyDictionary()
        """The modules whose parameters FSDP gathers for their forward."""
        self._copies: collections.Counter[str] = collections.Counter()
        self._running = _WatchedCalls()
        self._excused: list[tuple[Tensor, TensorType]] = []

    def on_model(self, scope: Scope, root: nn.Module) -> None:
        """The program is about to call `root`, or a part of it."""

    def on_gathered(self, scope: Scope, state: Iterable[State]) -> None:
        """FSDP has made these parameters whole, for the forward that is about to start."""

    def naming_for(self, model: nn.Module) -> Naming:
        return NAMING

    def on_optimizer(self, scope: Scope) -> None:
        """The program has given parameters to an optimizer."""

    def on_input(self, scope: Scope, place: Place, tensor: Tensor) -> Tensor:
        """Returns what the module is given instead."""
        return tensor

    def state_of(self, root: nn.Module) -> Iterator[State]:
        """All but the parameters that FSDP holds in pieces, which have no names as such."""
        parameters: Iterable[tuple[str, Tensor]] = root.named_parameters()
        if self._namings[root] is NAMING:
            parameters = () if root in self._units else unit_parameters(root)
        yield from self._placed("parameters", root, parameters)
        yield from self._placed("buffers", root, root.named_buffers())

    def _placed(
        self, section: str, root: nn.Module, tensors: Iterable[tuple[str, Tensor]]
    ) -> Iterator[State]:
        place, naming, seen = self._places[root], self._namings[root], set()
        for name, tensor in tensors:
            if not (id(tensor) in seen or nn.parameter.is_lazy(tensor)):
                seen.add(id(tensor))
                yield section, place._replace(name=name, pattern=naming.pattern(root, name)), tensor

    def _gathered(self, scope: Scope, unit: nn.Module, args: Any) -> None:
        name, root = self._places[unit].name, self._modules.root_of(unit)
        with unchecked(scope):
            parameters = unit_parameters(unit, f"{name}." if name else "")
            self.on_gathered(scope, self._placed("parameters", root, parameters))

    def prepare_module(self, call: ModuleCall) -> None:
        scope, module = call.scope, call.module
        is_watched = is_checking(scope) and scope.phase is not Phase.DECLARATION
        if not is_watched or observer_in(scope, ProfileObserver) is not self:
            return
        is_outermost = not self._running.calls or module not in self._places
        if module not in self._modules:
            self._add_model(module)
        if module not in self._modules:
            return
        root = self._modules.root_of(module)
        if self._namings[root].inside(module) is not None:
            return
        place: Place = self._places[module]
        if is_outermost:
            self.on_model(scope, root)

        def given(name: str, tensor: Tensor) -> Tensor:
            at = place._replace(pattern=f"{place.pattern}({name})")
            return tensor if is_dtensor(tensor) else self.on_input(scope, at, tensor)

        # Inner modules without parameters, such as activations, are used with any type.
        if (is_outermost and not in_backward()) or has_own_parameters(module):
            positional = zip(argument_names(module, len(call.args)), call.args, strict=True)
            call.args = [map_tensors(x, name, given) for name, x in positional]
            call.kwargs = {name: map_tensors(x, name, given) for name, x in call.kwargs.items()}
        hook = None
        if module in self._units and self._namings[root] is NAMING:
            # It comes after the hook with which FSDP2 gathers.
            hook = module.register_forward_pre_hook(functools.partial(self._gathered, scope))
        self._running.calls.append((call, hook))

    def after_module(self, call: ModuleCall) -> None:
        calls = self._running.calls
        if calls and calls[-1][0] is call and (hook := calls.pop()[1]):
            hook.remove()

    def _add_model(self, module: nn.Module) -> None:
        """Place the model that `module` is part of, unless `module` only wraps that model."""
        wrapped = model_around(module)
        naming = self.naming_for(wrapped)
        root = naming.unwrapped(wrapped)
        if not any(part is module for part in root.modules()):
            return
        known, owner = self._places.get(root), naming.owner(root)
        if known is None:
            self._copies[owner] += 1
        copy, stage = self._copies[owner] if known is None else known.copy, running_stage()
        self._modules.add(root)
        self._namings[root] = naming
        for name, part in root.named_modules():
            self._places[part] = Place(owner, copy, name, naming.pattern(root, name), stage)
        for unit in filter(is_fsdp_unit, wrapped.modules()):
            self._units[NAMING.unwrapped(unit)] = True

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


def observer_in(scope: Scope, kind: type[_Kind]) -> _Kind | None:
    """The innermost block's."""
    observers = () if scope.session is None else session_of(scope).observers
    return next((each for each in reversed(observers) if isinstance(each, kind)), None)


@while_checking.wrap(torch.optim.Optimizer, "add_param_group")
def _add_parameters(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    scope = current_scope()
    if is_checking(scope) and (observer := observer_in(scope, ProfileObserver)):
        with unchecked(scope):
            observer.on_optimizer(scope)


@while_checking.wrap(distributed_c10d, "_new_group_with_tag")
def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    group = original(*args, **kwargs)
    if observer := observer_in(current_scope(), ProfileObserver):
        observer.groups.made(group, kwargs.get("group_desc"))
    return group
