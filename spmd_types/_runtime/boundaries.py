"""Functions whose inputs and outputs are declared as trees of types."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Final, TypeVar

import torch
from torch.utils import _pytree as pytree

from .._core.diagnostics.codes import Code
from .._core.diagnostics.errors import SpmdTypeError, refusal
from .annotations.tensors import assert_type
from .specs import PartitionSpec
from .tracebacks import api_boundary

_F = TypeVar("_F", bound=Callable[..., Any])


class _Infer:
    def __repr__(self) -> str:
        return "Infer"

    def __reduce__(self) -> str:
        return "Infer"


Infer: Final = _Infer()
"""As `in_types`: take the inputs as they come."""


def typed_boundary(
    in_types: Any,
    out_types: Any,
    body: Callable[[], AbstractContextManager[None]],
    is_on: Callable[[], bool],
) -> Callable[[_F], _F]:
    def decorate(fn: _F) -> _F:
        @functools.wraps(fn)
        def bounded(*args: Any, **kwargs: Any) -> Any:
            if not is_on():
                return fn(*args, **kwargs)
            if in_types is not Infer:
                _assert_tree(args, in_types, "in_types")
            with body():
                result = fn(*args, **kwargs)
            _assert_tree(result, out_types, "out_types")
            return result

        return bounded  # type: ignore[return-value]

    return decorate


@api_boundary
def _assert_tree(values: Any, types: Any, argument: str) -> None:
    if types is Infer:
        raise _misfit(argument, "cannot be Infer")
    leaves, structure = pytree.tree_flatten(values)
    try:
        entries = structure.flatten_up_to(types)
    except (ValueError, TypeError) as error:
        raise _misfit(argument, f"does not mirror the values: {error}") from None
    for position, (value, entry) in enumerate(zip(leaves, entries, strict=True)):
        if isinstance(value, torch.Tensor):
            assert_type(value, *_declaration(entry, f"{argument}, at leaf {position},"))
        elif entry is not None:
            problem = f"gives {entry!r} to a {type(value).__name__}; write None for a non-tensor"
            raise _misfit(f"{argument}, at leaf {position},", problem)


def _declaration(entry: Any, where: str) -> tuple[Any, PartitionSpec | None]:
    if isinstance(entry, PartitionSpec):
        return {}, entry
    if isinstance(entry, dict):
        return entry, None
    if isinstance(entry, tuple) and len(entry) == 2:
        types, spec = entry
        if isinstance(types, dict) and (spec is None or isinstance(spec, PartitionSpec)):
            return types, spec
    raise _misfit(where, f"gives {entry!r} to a tensor; write a dict, a PartitionSpec or a pair")


def _misfit(where: str, problem: str) -> SpmdTypeError:
    return refusal(Code.BAD_ANNOTATION, f"{where} {problem}")
