"""What users have declared about their autograd Functions and backward hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Final, TypeVar, overload

import torch

_Class = TypeVar("_Class", bound=type)
_F = TypeVar("_F", bound=Callable[..., Any])

registered_functions: Final[weakref.WeakSet[type]] = weakref.WeakSet()
local_functions: Final[weakref.WeakSet[type]] = weakref.WeakSet()
decompositions: Final[weakref.WeakKeyDictionary[type, Callable[..., Any]]] = (
    weakref.WeakKeyDictionary()
)
# Not a WeakSet: a bound method dies at once, and is equal to the next one made.
_local_hooks: Final[list[Any]] = []


def require_function(cls: Any, caller: str) -> None:
    if not (isinstance(cls, type) and issubclass(cls, torch.autograd.Function)):
        raise TypeError(f"{caller} takes a subclass of torch.autograd.Function, got {cls!r}")


def register_autograd_function(cls: _Class) -> _Class:
    """Declare that `cls` is typed by its `typecheck_forward` or its `spmd_typecheck`."""
    require_function(cls, "register_autograd_function")
    hooks = [name for name in ("typecheck_forward", "spmd_typecheck") if hasattr(cls, name)]
    if len(hooks) != 1:
        raise TypeError(
            f"{cls.__name__} must define exactly one of `spmd_typecheck` and `typecheck_forward`; "
            f"it has {'both' if hooks else 'neither'}"
        )
    if not callable(getattr(cls, hooks[0])):
        raise TypeError(f"{cls.__name__}.{hooks[0]} must be a static method")
    registered_functions.add(cls)
    return cls


def register_local_autograd_function(cls: _Class) -> _Class:
    """Declare that `cls` does not communicate, so that it is typed like any non-linear op."""
    require_function(cls, "register_local_autograd_function")
    local_functions.add(cls)
    return cls


@overload
def register_decomposition(cls: type) -> Callable[[_F], _F]: ...
@overload
def register_decomposition(cls: type, ref_impl: _F) -> _F: ...
def register_decomposition(cls: type, ref_impl: Callable[..., object] | None = None) -> object:
    """Type `cls` by running `ref_impl`, the same computation in typed ops, on meta tensors."""
    require_function(cls, "register_decomposition")

    def register(reference: _F) -> _F:
        if not callable(reference):
            raise TypeError(f"register_decomposition: `ref_impl` must be callable: {reference!r}")
        decompositions[cls] = reference
        return reference

    return register if ref_impl is None else register(ref_impl)


def register_local_backward_hook(fn: _F) -> _F:
    """Declare that a module's backward hook leaves the types of gradients alone."""
    if not callable(fn):
        raise TypeError(f"register_local_backward_hook takes a function, got {fn!r}")
    if not is_local_hook(fn):
        _local_hooks.append(fn)
    return fn


def is_local_hook(hook: Any) -> bool:
    return hook in _local_hooks or getattr(hook, "__func__", None) in _local_hooks
