"""The base of our TorchDispatchModes, which see each kernel on plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch.utils._python_dispatch import TorchDispatchMode, _push_mode

from .private import (
    FAKE_MODE,
    NO_DISPATCH,
    DisableTorchFunction,
    count_dispatch_modes,
    get_dispatch_mode,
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
