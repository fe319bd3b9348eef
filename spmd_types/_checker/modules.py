"""Calls of modules: telling observers of them, and where each module is in its model."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime.naming import modules_on_stack
from .._runtime.scope import current_scope
from .._torch.patching import Patches
from .events import ModuleCall, Observer
from .mode import unchecked
from .module_paths import WRAPPED_NAMES as WRAPPED_NAMES
from .module_paths import paths_in as paths_in
from .session import session_of

_EVENTS: Final = ("prepare_module", "before_module", "after_module")
_while_heard: Final = Patches()


def module_events_for(observers: Iterable[Observer]) -> contextlib.AbstractContextManager[None]:
    """`nn.Module` is patched only while an observer listens, so that other runs pay nothing."""
    if any(observer.wants(event) for observer in observers for event in _EVENTS):
        return _while_heard.applied()
    return contextlib.nullcontext()


class _InnermostModule(threading.local):
    module: nn.Module | None = None


_innermost: Final = _InnermostModule()


def running_module() -> nn.Module | None:
    """The innermost that this thread is calling. It is known to an observer of module events."""
    return _innermost.module


@_while_heard.wrap(nn.Module, "_call_impl")
def _call_module(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (scope := current_scope()).session is None:
        return original(module, *args, **kwargs)
    session, outer = session_of(scope), _innermost.module
    call = ModuleCall(scope, module, args, kwargs)
    try:
        session.notify(scope, "prepare_module", call)
        _innermost.module = module
        session.notify(scope, "before_module", call)
        call.result = original(module, *call.args, **call.kwargs)
        return call.result
    finally:
        _innermost.module = outer
        if listeners := session.listeners("after_module"):
            with unchecked(scope):
                for observer in reversed(listeners):
                    observer.after_module(call)


def _unless_checking(_: object) -> property:
    """`module.compile()` keeps the `_call_impl` of its day. Checked code runs eagerly anyway."""

    def read(module: nn.Module) -> Any:
        is_checked = current_scope().session is not None
        return None if is_checked else module.__dict__.get("_compiled_call_impl")

    return property(read, lambda module, call: vars(module).update(_compiled_call_impl=call))


_while_heard.replace(nn.Module, "_compiled_call_impl", _unless_checking)


def model_around(
    module: nn.Module, unwrap: Callable[[nn.Module], nn.Module] = lambda model: model
) -> nn.Module:
    """The outermost module that holds `module` and has a method running, such as `generate`."""
    outer = map(unwrap, modules_on_stack())
    return next((each for each in outer if any(part is module for part in each.modules())), module)


class _Position(NamedTuple):
    root: weakref.ref[nn.Module]
    name: str
    path: str


class ModuleTree:
    """The models that an observer has met. It keeps none of them alive."""

    def __init__(self) -> None:
        self._positions: MutableMapping[nn.Module, _Position] = WeakIdKeyDictionary()
        self._roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def __contains__(self, module: nn.Module) -> bool:
        at = self._positions.get(module)
        return at is not None and at.root() is not None

    def add(self, root: nn.Module) -> None:
        """Place all that `root` holds, even parts that were roots until now."""
        for (name, module), (path, _) in zip(root.named_modules(), paths_in(root), strict=True):
            self._roots.pop(id(module), None)
            self._positions[module] = _Position(weakref.ref(root), name, path)
        self._roots[id(root)] = root

    @property
    def roots(self) -> list[nn.Module]:
        return list(self._roots.values())

    def root_of(self, module: nn.Module) -> nn.Module:
        root = self._positions[module].root()
        assert root is not None
        return root

    def name_of(self, module: nn.Module) -> str:
        """As its root's `named_modules()` spells it, such as `module.layers.0`."""
        return self._positions[module].name

    def path_of(self, module: nn.Module) -> str:
        """Its name free of wrappers, such as `layers.0`. A root's is empty."""
        return self._positions[module].path

    def path_of_tensor(self, tensor: Tensor) -> str | None:
        """The name of a parameter or a buffer, free of wrappers, such as `layers.0.weight`."""
        for root in self.roots:
            for path, module in paths_in(root):
                # FSDP1 leaves views of its flat parameter as plain attributes.
                for held in (module._parameters, module._buffers, vars(module)):
                    for name, value in held.items():
                        if value is tensor:
                            return f"{path}.{name}".lstrip(".")
        return None
