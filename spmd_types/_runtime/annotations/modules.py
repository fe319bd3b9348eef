"""Declaring the types of a module's parameters and buffers by name."""

from __future__ import annotations

import difflib
import fnmatch
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from ..._core.axis_types import R
from ..._core.diagnostics.errors import Conflict, SpmdTypeError, error_for
from ..._core.rules.assertions import refine
from ..._core.tensor_type import EMPTY, TensorType
from ..._torch.patching import Original, for_good
from ..memory import retype, stamp, type_of
from ..naming import tabulate
from ..scope import current_scope, fail
from ..specs import PartitionSpec, merge_parts, resolve_declaration
from ..tags import Origin, is_dtensor, is_stated, origin_of, own_type
from ..tracebacks import api_boundary
from .tensors import declare, open_to

_Module = TypeVar("_Module", bound=torch.nn.Module)
_ANNOTATIONS = "_spmd_annotations"


@api_boundary
def annotate(module: _Module, types: Mapping[str, object]) -> _Module:
    """Declare the types of parameters and buffers by the patterns of their names.

    Patterns are `fnmatch`'s, and a leading `*.` also matches nothing. A value is what
    `assert_type` takes, or a tuple of such. Where several patterns give a tensor a type on the same
    axis, the last one holds. Nothing is changed if there is an error.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"annotate: `module` must be an nn.Module, got {type(module).__name__}")
    if not isinstance(types, Mapping):
        raise TypeError(f"annotate: `types` must map name patterns to types, got {types!r}")
    state = dict(module.named_parameters(remove_duplicate=False))
    tensors: dict[str, torch.Tensor] = state | dict(module.named_buffers(remove_duplicate=False))
    declared: dict[int, tuple[str, TensorType]] = {}
    for pattern, value in types.items():
        for name in _matches(pattern, list(tensors)):
            typ = _resolve(pattern, value, name, tensors[name])
            earlier = declared.get(id(tensors[name]), (name, EMPTY))[1]
            declared[id(tensors[name])] = name, _override(earlier, typ)
    fitting = [(name, typ) for name, typ in declared.values() if _fits(name, tensors[name], typ)]
    for name, typ in fitting:
        if (initial := _initial_type(tensors[name])) is not type_of(tensors[name]):
            retype(tensors[name], type_of(tensors[name]), initial or EMPTY, None)
        declare(tensors[name], typ)
    for name, parameter in state.items():
        if id(parameter) in declared:
            path, _, own_name = name.rpartition(".")
            kept = vars(module.get_submodule(path)).setdefault(_ANNOTATIONS, {})
            kept[own_name] = type_of(parameter), origin_of(parameter)
    _follow_moves()
    return module


@functools.cache
def _follow_moves() -> None:
    """`to` and its kin replace buffers, and some parameters, mostly before checking begins."""

    @for_good.wrap(torch.nn.Module, "_apply")
    def move(original: Original, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = _own_state(module).items()
        before = [(name, own_type(x), origin_of(x)) for name, x in state if is_stated(x)]
        result = original(module, *args, **kwargs)
        moved = _own_state(module)
        for name, typ, origin in before:
            new = moved.get(name)
            if typ is not None and new is not None and not is_dtensor(new) and not is_stated(new):
                stamp(new, typ, origin)
        return result


def _own_state(module: torch.nn.Module) -> dict[str, Any]:
    return dict((*module._parameters.items(), *module._buffers.items()))


def annotation_in(module: torch.nn.Module, name: str) -> tuple[TensorType | None, Origin | None]:
    """What `annotate` said of one of the module's own parameters, which may since be replaced."""
    typ, origin = vars(module).get(_ANNOTATIONS, {}).get(name, (None, None))
    if not isinstance(typ, TensorType):
        return None, None
    return typ, origin if isinstance(origin, Origin) else None


def matches_pattern(name: str, pattern: str) -> bool:
    bare = pattern.removeprefix("*.")
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, bare)


def _matches(pattern: str, names: list[str]) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"annotate: a pattern must be a string, got {pattern!r}")
    found = [name for name in names if matches_pattern(name, pattern)]
    if not found:
        closest = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
        hint = f"the closest names are {', '.join(closest)}" if closest else "the module has none"
        raise ValueError(f"annotate: pattern {pattern!r} matches no parameter or buffer; {hint}")
    return found


def _resolve(pattern: str, value: Any, name: str, tensor: torch.Tensor) -> TensorType:
    where = f"annotate: `{name}`, matched by {pattern!r}"
    if is_dtensor(tensor):
        raise TypeError(f"{where}, is a DTensor; annotate the module before sharding it")
    if value is None:
        raise TypeError(f"{where}, is given None for its type")
    several = isinstance(value, (tuple, list)) and not isinstance(value, PartitionSpec)
    try:
        return resolve_declaration(*merge_parts(value if several else [value]), tensor.ndim)
    except TypeError as error:
        raise TypeError(f"{where}: {error}") from None
    except SpmdTypeError as error:
        error.context = f"in {where}"
        raise


def _override(earlier: TensorType, later: TensorType) -> TensorType:
    kept = earlier.without_axes(later.axes).spec
    spec = kept or later.spec
    if kept and later.spec:
        spec = tuple(old + new for old, new in zip(kept, later.spec, strict=True))
    return TensorType.of({**earlier.axes, **later.axes}, spec)


def _initial_type(tensor: torch.Tensor) -> TensorType | None:
    """That a buffer starts out as a constant says nothing of how it is used."""
    typ = type_of(tensor)
    if typ is None or origin_of(tensor) is not None or isinstance(tensor, torch.nn.Parameter):
        return typ
    return typ.replace(loose={*typ.loose, *(axis for axis, kind in typ.axes.items() if kind is R)})


def _fits(name: str, tensor: torch.Tensor, declared: TensorType) -> bool:
    try:
        refine(open_to(tensor, _initial_type(tensor), declared), declared)
    except Conflict as conflict:
        found = conflict.diagnostic("annotate", [f"`{name}`"], tabulate([(name, tensor)]))
    else:
        return True
    fail(current_scope(), error_for(found))
    return False
