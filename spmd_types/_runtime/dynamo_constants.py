"""Runs annotation functions while Dynamo traces, so that the graph holds nothing of them.

Dynamo cannot follow interning or weak tables. But these functions depend only on types, axes and
numbers of dims. So their arguments are frozen into constants, which installs the right guards,
the real function runs once on stand-ins, and only its effect on the tensors' types is traced.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, Final, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from .._core import mesh_axis, tensor_type
from .._core.mesh import Mesh
from .._core.mesh_axis import MeshAxis
from .._core.tensor_type import TensorType
from .scope import Scope, current_scope, enter
from .tags import TYPE, own_type

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Compiled code can hand out an object only if it can reach it from a global.
_outcomes: Final = types.ModuleType("outcomes")
_serials: Final = itertools.count()


def foldable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let compiled code call `function`, whose only effect is to retype its tensor arguments."""

    @functools.wraps(function)
    def folded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if is_dynamo_compiling():
            return _fold(function, args, kwargs)  # type: ignore[no-any-return]
        return function(*args, **kwargs)

    return folded


def _fold(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors: list[Any] = []
    mesh = current_scope().mesh
    axes = None if mesh is None else (mesh.axes, mesh.local_axes, mesh.names)
    name = _evaluate(function, _freeze((axes, args, kwargs), tensors))
    error, result, changes = getattr(_outcomes, name)
    if error is not None:
        # Let the real call raise the real exception, unless the graph may not be broken.
        torch._dynamo.graph_break(msg=error)
        return torch.compiler.disable(function)(*args, **kwargs)
    for index, typ in changes:
        setattr(tensors[index], TYPE, typ)
    return _restore(result, tensors)


def _freeze(value: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """`value` as nested tuples of constants. The tensors in it are appended to `tensors`."""
    if value is None or isinstance(value, (str, int, enum.Enum)):
        return "constant", value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor", value.ndim, value.requires_grad, _freeze(own_type(value), [])
    if isinstance(value, (MeshAxis, TensorType)):
        return "interned", id(value)
    if isinstance(value, ProcessGroup):
        return "group", value.group_name
    if isinstance(value, DeviceMesh):
        return _freeze([value.get_group(name) for name in value.mesh_dim_names or ()], [])
    if isinstance(value, (tuple, list, set, frozenset)):
        return "container", type(value), *[_freeze(item, tensors) for item in value]
    if isinstance(value, dict) or hasattr(value, "items"):
        return "container", dict, *[_freeze(item, tensors) for item in value.items()]
    if hasattr(value, "__dataclass_fields__"):
        fields = [getattr(value, name) for name in _field_names(type(value))]
        return "container", type(value), *[_freeze(field, tensors) for field in fields]
    return "other", _freeze(own_type(value), [])


def _thaw(frozen: tuple[Any, ...], stand_ins: list[torch.Tensor]) -> Any:
    kind, first, *rest = frozen
    if kind == "constant":
        return first
    if kind == "tensor":
        stand_in = torch.empty((1,) * first, device="meta", requires_grad=rest[0])
        setattr(stand_in, TYPE, _thaw(rest[1], []))
        stand_ins.append(stand_in)
        return stand_in
    if kind == "interned":
        known = (*mesh_axis._interned.values(), *tensor_type._interned.values())
        return next(value for value in known if id(value) == first)
    if kind == "group":
        return distributed_c10d._resolve_process_group(first)  # type: ignore[attr-defined]
    if kind == "container":
        items = [_thaw(item, stand_ins) for item in rest]
        return first(items) if first in (tuple, list, set, frozenset, dict) else first(*items)
    return types.SimpleNamespace(**{TYPE: _thaw(first, [])})


def _constant(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


@_constant
def _evaluate(function: Callable[..., Any], frozen: tuple[Any, ...]) -> str:
    """Call `function` for real, and return the name under which the outcome is kept."""
    stand_ins: list[torch.Tensor] = []
    outcome: tuple[Any, ...]
    try:
        axes, args, kwargs = _thaw(frozen, stand_ins)
        before = [own_type(stand_in) for stand_in in stand_ins]
        with enter(Scope(axes and Mesh(*axes))):
            result = function(*args, **kwargs)
        after = [own_type(stand_in) for stand_in in stand_ins]
        changes = tuple((at, typ) for at, typ in enumerate(after) if typ is not before[at])
        outcome = None, _describe(result, stand_ins), changes
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}", None, ()
    name = f"outcome{next(_serials)}"
    setattr(_outcomes, name, outcome)
    return name


def _describe(result: Any, stand_ins: list[torch.Tensor]) -> tuple[Any, ...]:
    if isinstance(result, torch.Tensor):
        index = next((at for at, tensor in enumerate(stand_ins) if tensor is result), None)
        return ("alias", own_type(result)) if index is None else ("argument", index)
    if isinstance(result, (tuple, list, set, frozenset, dict)):
        items = result.items() if isinstance(result, dict) else result
        return "container", type(result), *(_describe(item, stand_ins) for item in items)
    return "constant", result


def _restore(description: tuple[Any, ...], tensors: list[Any]) -> Any:
    kind, first, *rest = description
    if kind == "argument":
        return tensors[first]
    if kind == "alias":
        alias = tensors[0].view_as(tensors[0])
        setattr(alias, TYPE, first)
        return alias
    if kind == "container":
        items = [_restore(item, tensors) for item in rest]
        return first(items) if first in (tuple, list, set, frozenset, dict) else first(*items)
    return first
