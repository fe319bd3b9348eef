"""Computing in float32 what a script asks for in 16 bits, whose rounding hides small faults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._torch.arguments import tensors_in
from .kernels import COPIES, Traits

_NARROW: Final = (torch.bfloat16, torch.float16)


class Widening:
    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()
        """Those that have been widened."""

    def requests(
        self, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments, asking for float32 wherever they asked for 16 bits."""
        if traits.only_aliases:
            wanted = args[-1] if traits.name == "view" else None
            is_bits = isinstance(wanted, torch.dtype) and wanted.itemsize == 2
            if is_bits and self.dtypes and args[0].dtype is torch.float32:
                raise TypeError("a tensor that was widened to float32 is read as 16-bit words")
            return args, kwargs
        return [self._wide(each) for each in args], {k: self._wide(v) for k, v in kwargs.items()}

    def _wide(self, value: Any) -> Any:
        if type(value) is torch.dtype and value in _NARROW:
            self.dtypes.add(value)
            return torch.float32
        return value

    def operands(
        self, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Tensors that came from a file have their 16 bits still, and meet widened ones."""
        if traits.writes or traits.name in COPIES or not traits.is_aten:
            return args, kwargs
        narrow = {each.dtype for each in tensors_in((args, kwargs)) if each.dtype in _NARROW}
        if not narrow:
            return args, kwargs
        self.dtypes |= narrow
        widened: tuple[Sequence[Any], dict[str, Any]] = tree_map_only(
            Tensor, lambda x: x.float() if x.dtype in _NARROW else x, (args, kwargs)
        )
        return widened
