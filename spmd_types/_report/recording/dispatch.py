"""The dispatch mode that sees every kernel: backward's, the optimizer's, and unchecked ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Final

import torch
from torch._C import DisableTorchFunction, DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from ..._runtime.mesh.axes import Backend
from .costs import flatten

_C: Final[Any] = torch._C


@functools.cache
def _is_composite(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, func.name())
    own = (DispatchKey.CPU, DispatchKey.CUDA)
    is_known = _C._dispatch_has_kernel(func.name())
    return is_known and has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, own))


class Kernels(TorchDispatchMode):
    """Hands each op on plain tensors to `run`."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # DTensor works out its shapes under FakeTensorMode.
        is_fake = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
        plain = _C._disabled_torch_dispatch_impl
        if not is_fake and any(kind.__torch_dispatch__ is not plain for kind in types):
            return NotImplemented  # The subclass will call ops on what it wraps.
        is_whole = _is_composite(func) and not any(x.is_nested for x in flatten(args))
        run = self._open if is_whole else self._run
        with DisableTorchFunction():
            return func(*args, **kwargs or {}) if is_fake else run(func, args, kwargs or {})

    def _open(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """In inference mode, an op such as `linear` arrives before it is taken apart."""
        _C._push_on_torch_dispatch_stack(self)
        try:
            return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            _C._pop_torch_dispatch_stack(None)

    def install(self) -> None:
        _C._push_on_torch_dispatch_stack(self)
        Backend.own_dispatch_modes += 1

    def remove(self) -> None:
        """The program may have left modes of its own above this one."""
        Backend.own_dispatch_modes -= 1
        count = _C._len_torch_dispatch_stack()
        for mode in reversed([_C._pop_torch_dispatch_stack(None) for _ in range(count)]):
            if mode is not self:
                torch.utils._python_dispatch._push_mode(mode)
