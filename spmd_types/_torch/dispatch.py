"""The base of our TorchDispatchModes, which see each kernel on plain tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode

from .arguments import tensors_in
from .private import (
    FAKE_MODE,
    NO_DISPATCH,
    DisableTorchFunction,
    DispatchKey,
    count_dispatch_modes,
    get_dispatch_mode,
    has_kernel,
    has_kernel_for,
    pop_dispatch_mode,
    push_dispatch_mode,
)


class KernelMode(TorchDispatchMode):
    """A subclass defines `run`. A wrapper such as a DTensor is left to unwrap itself first."""

    supports_higher_order_operators = True
    installed: ClassVar[int] = 0
    """How many are in force. Unlike a program's modes, they take direct collectives."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # DTensor works out its shapes under FakeTensorMode.
        is_fake = get_dispatch_mode(FAKE_MODE) is not None
        if types and not is_fake and any(t.__torch_dispatch__ is not NO_DISPATCH for t in types):
            return NotImplemented
        with DisableTorchFunction():
            return func(*args, **kwargs or {}) if is_fake else self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def look_inside(
        self, body: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """From `run`, call the body of an op that is made of others, which are then seen too."""
        push_dispatch_mode(self)
        try:
            return body(*args, **kwargs)
        finally:
            pop_dispatch_mode(None)

    def install(self) -> None:
        push_dispatch_mode(self)
        KernelMode.installed += 1

    def remove(self) -> None:
        """The program may have left modes of its own above this one."""
        KernelMode.installed -= 1
        for mode in reversed([pop_dispatch_mode(None) for _ in range(count_dispatch_modes())]):
            if mode is not self:
                _push_mode(mode)


@functools.cache
def _is_composite(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    has = functools.partial(has_kernel_for, func.name())
    own = (DispatchKey.CPU, DispatchKey.CUDA)
    is_known = has_kernel(func.name())
    return is_known and has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, own))


def composite_body(func: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """Below autograd, as in inference mode, an op such as `linear` arrives in one piece."""
    if _is_composite(func) and not any(each.is_nested for each in tensors_in(args)):
        return functools.partial(func._op_dk, DispatchKey.CompositeImplicitAutograd)
    return None
