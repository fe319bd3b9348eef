"""Reading, declaring and overwriting the type of a tensor. It all works with checking off."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar, cast

import torch

from ..._core.axis_types import AxisType, I, PerMeshAxisSpmdType, R, to_local_type
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, SpmdTypeError, refusal
from ..._core.mesh import move_to_mesh
from ..._core.mesh_axis import MeshAxis, axis_label
from ..._core.rules.assertions import refine
from ..._core.tensor_type import EMPTY, UNKNOWN, TensorType
from ..._torch.private import DisableTorchFunction
from .. import memory
from ..dynamo_constants import foldable
from ..functions.hook_run import cover
from ..mesh.axes import DeviceMeshAxis, format_axis, normalize_axis
from ..mesh.current import MeshLike, to_mesh
from ..naming import quoted_name, tabulate
from ..scope import Phase, current_scope, fail
from ..specs import (
    HasItems,
    PartitionSpec,
    PerMeshAxisSpmdTypesArg,
    SpmdType,
    normalize_local_type,
    public_spec,
    require_type,
    resolve_types,
)
from ..tags import Origin, OriginKind, is_dtensor, origin_of
from ..trace_log import Tracing, log_types
from ..tracebacks import api_boundary
from .declarations import declared_type

_T = TypeVar("_T")
_Declaration: TypeAlias = HasItems | SpmdType | PartitionSpec | AxisType | None


class NdimWithSpmdType:
    """Stands for a tensor in a typing rule: it has a number of dims and a type, but no shape."""

    def __init__(self, ndim: int) -> None:
        if not isinstance(ndim, int) or ndim < 0:
            raise ValueError(f"ndim must be a non-negative int, got {ndim!r}")
        self.ndim = ndim

    def dim(self) -> int:
        return self.ndim

    def __repr__(self) -> str:
        return f"NdimWithSpmdType({self.ndim}, {memory.type_of(self) or {}})"


def require_tensor(value: object, function: str, argument: str = "tensor") -> None:
    if not isinstance(value, (torch.Tensor, NdimWithSpmdType)):
        found = "None" if value is None else type(value).__name__
        raise TypeError(f"{function}: `{argument}` must be a tensor, got {found}")


@foldable
def has_local_type(tensor: object) -> bool:
    """Whether `tensor` is typed, even if on no axis."""
    return memory.type_of(tensor) not in (None, UNKNOWN)


@foldable
def get_local_type(value: object) -> dict[MeshAxis, AxisType]:
    """The type on each axis of a tensor or `Scalar`; empty if it is untyped."""
    return dict((memory.type_of(value) or EMPTY).axes)


@foldable
def maybe_get_axis_local_type(tensor: object, axis: DeviceMeshAxis) -> AxisType | None:
    """The type on one axis, or None if there is none."""
    return (memory.type_of(tensor) or EMPTY).axes.get(normalize_axis(axis))


@foldable
def get_axis_local_type(tensor: object, axis: DeviceMeshAxis) -> AxisType:
    """The type on one axis. Raises ValueError if there is none."""
    typ = maybe_get_axis_local_type(tensor, axis)
    if typ is None:
        found = memory.type_of(tensor) or EMPTY
        raise ValueError(f"the tensor has no type on axis {format_axis(axis)}; it is {found!r}")
    return typ


@foldable
def get_partition_spec(tensor: object) -> PartitionSpec | None:
    """Which axes shard which dims, or None if that was never said."""
    spec = (memory.type_of(tensor) or EMPTY).spec
    return None if spec is None else public_spec(spec)


@api_boundary
@foldable
def assert_type(
    tensor: _T, *types: _Declaration, partition_spec: PartitionSpec | None = None
) -> _T:
    """Check `tensor` on the axes that it has a type on, declare it on the rest, and return it.

    `types` are merged as by `merge_types`. A list or tuple is asserted item by item.
    """
    if isinstance(tensor, (list, tuple)):
        items = [assert_type(item, *types, partition_spec=partition_spec) for item in tensor]
        return cast(_T, getattr(tensor, "_make", type(tensor))(items))
    if type(tensor) is not torch.Tensor:
        require_tensor(tensor, "assert_type")
        if is_dtensor(tensor):
            raise TypeError("assert_type takes plain tensors; a DTensor's placements are its type")
    declare(tensor, declared_type(types, partition_spec, ndim_of(tensor)))
    return tensor


def ndim_of(tensor: Any) -> int:
    with DisableTorchFunction():
        ndim: int = tensor.ndim
    return ndim


def declare(tensor: Any, declared: TensorType) -> None:
    """`assert_type`, for a resolved declaration."""
    cover(tensor)
    before, error = memory.type_of(tensor), None
    try:
        after = refine(open_to(tensor, before, declared), declared)
    except Conflict as conflict:
        error = None if current_scope().absent else blame(conflict, "assert_type", tensor)
        after = refine((before or EMPTY).without_axes(declared.axes).replace(spec=None), declared)
    if error is not None:
        _fail(error, tensor)
    relabel(tensor, before, after, "declared", OriginKind.STATED)
    if Tracing.enabled:
        log_types("assert_type", [before], after)


def open_to(tensor: Any, typ: TensorType | None, declared: TensorType) -> TensorType:
    """The part of the tensor's type `typ` that a declaration has to agree with."""
    origin = origin_of(tensor)
    if typ is not None and origin is not None and origin.kind is OriginKind.PROFILED:
        return typ.replace(loose={*typ.loose, *declared.axes})
    return typ or EMPTY


def blame(conflict: Conflict, op: str, tensor: Any) -> SpmdTypeError:
    """The error for a rule's objection to its only operand."""
    name = quoted_name(tensor, "the tensor")
    return conflict.error(op, [name], tabulate([(name, tensor)]))


def _fail(error: SpmdTypeError, tensor: Any) -> None:
    scope = current_scope()
    # What a Function's body asserts of its inputs does not depend on our following the body.
    if scope.phase is Phase.FORWARD and scope.function.has_input(tensor):
        scope = scope.function.scope
    fail(scope, error)


def relabel(
    tensor: Any,
    before: TensorType | None,
    after: TensorType,
    what: str,
    kind: OriginKind = OriginKind.DERIVED,
) -> None:
    # Stamping would hide from a bucket the different types of its parts.
    if after is not before:
        changed = before is None or after.axes != before.axes or after.spec != before.spec
        is_news = changed or origin_of(tensor) is None
        memory.retype(tensor, before, after, Origin(what, kind=kind) if is_news else None)
    if isinstance(tensor, torch.Tensor):
        if memory.is_parameter(tensor):
            memory.keep_pinned(tensor)
        else:
            memory.note_version(tensor, create=False)
        scope = current_scope()
        if scope.session is not None:
            scope.session.declared(scope, tensor, before)


def assert_local_type(tensor: _T, type: _Declaration) -> _T:
    """An older name for `assert_type(tensor, type)`."""
    return assert_type(tensor, type)


@api_boundary
@foldable
def assert_type_like(
    tensor: object, source: object, overrides: PerMeshAxisSpmdTypesArg | None = None
) -> None:
    """Assert the types and the spec of `source`, with `overrides` replacing some axes."""
    _assert_like("assert_type_like", tensor, source, overrides, get_partition_spec(source))


@api_boundary
@foldable
def assert_local_type_like(
    tensor: object, source: object, overrides: PerMeshAxisSpmdTypesArg | None = None
) -> None:
    """Assert the types of `source`, but not its spec, with `overrides` replacing some axes."""
    _assert_like("assert_local_type_like", tensor, source, overrides, None)


def _assert_like(
    function: str,
    tensor: Any,
    source: Any,
    overrides: PerMeshAxisSpmdTypesArg | None,
    spec: PartitionSpec | None,
) -> None:
    if source is None:
        require_tensor(source, function, "source")
    like = memory.type_of(source) or EMPTY
    known = {axis: typ for axis, typ in like.axes.items() if not like.is_unknown_on(axis)}
    if like.open and isinstance(tensor, torch.Tensor) and memory.type_of(tensor) is None:
        memory.stamp(tensor, UNKNOWN)
    assert_type(tensor, known | resolve_types(overrides or {}, None), partition_spec=spec)


@api_boundary
@foldable
def mutate_type(
    tensor: _T,
    axis: DeviceMeshAxis | None = None,
    *,
    src: PerMeshAxisSpmdType | PerMeshAxisSpmdTypesArg,
    dst: PerMeshAxisSpmdType | PerMeshAxisSpmdTypesArg,
) -> _T:
    """Overwrite `src` with `dst` in the type of `tensor`, taking your word for it.

    It acts on `axis`, on the keys of `src` or `dst` if they are dicts, or else on every axis.
    """
    require_tensor(tensor, "mutate_type")
    before = memory.type_of(tensor)
    current = before or EMPTY
    changes = _mutations(current, axis, src, dst)
    for changed, (wanted, _) in changes.items():
        found = current.axes.get(changed)
        if found is not wanted and not (current.is_unknown_on(changed) or current_scope().absent):
            name = quoted_name(tensor, "the tensor")
            state = "has no type" if found is None else f"is {current.label(changed)}"
            message = f"mutate_type was given src={wanted!r}, but {name} {state}"
            error = refusal(
                Code.ASSERTION_FAILED,
                f"{message} on `{axis_label(changed)}`",
                notes=tabulate([(name, tensor)]),
                axis=changed,
            )
            _fail(error, tensor)
    if changes:
        # Zeros stay zeros whatever they are called, so that they can still be accumulated into.
        keeps_content = current.is_zero and not memory.is_parameter(tensor)
        kept = current if keeps_content else current.firm()
        after = kept.with_axes({changed: typ for changed, (_, typ) in changes.items()})
        relabel(tensor, before, after, "retyped", OriginKind.STATED)
    return tensor


def _mutations(
    current: TensorType, axis: DeviceMeshAxis | None, src: Any, dst: Any
) -> dict[MeshAxis, tuple[AxisType, AxisType]]:
    tables = [resolve_types(side, None) for side in (src, dst) if hasattr(side, "items")]
    if tables and axis is not None:
        raise refusal(Code.BAD_ANNOTATION, "mutate_type takes either `axis` or dicts, not both")
    if len(tables) == 2 and set(map(normalize_axis, src)) != set(map(normalize_axis, dst)):
        raise refusal(Code.BAD_ANNOTATION, "mutate_type: `src` and `dst` name different axes")
    axes = tables[0] if tables else current.axes if axis is None else [normalize_axis(axis)]

    def types(side: Any, what: str) -> Mapping[MeshAxis, PerMeshAxisSpmdType]:
        if hasattr(side, "items"):
            return resolve_types(side, None)
        require_type(side, f"mutate_type: `{what}`")
        return dict.fromkeys(axes, side)

    old, new = types(src, "src"), types(dst, "dst")
    return {a: (to_local_type(old[a]), to_local_type(new[a])) for a in axes if a.size() > 1}


@api_boundary
@foldable
def reinterpret_no_grad(
    tensor: torch.Tensor, axis: DeviceMeshAxis, *, dst: AxisType
) -> torch.Tensor:
    """Relabel R as I or the reverse, in place, on a tensor that takes no gradient."""
    require_tensor(tensor, "reinterpret_no_grad")
    if dst not in (R, I):
        raise ValueError(f"reinterpret_no_grad: `dst` must be R or I, got {dst!r}")
    if tensor.requires_grad:
        raise ValueError(
            "reinterpret_no_grad: the tensor requires grad; use convert, which has a backward"
        )
    found = maybe_get_axis_local_type(tensor, axis)
    return mutate_type(tensor, axis, src=found if found in (R, I) else dst, dst=dst)


@api_boundary
@foldable
def reinterpret_mesh(
    tensor: torch.Tensor, type: PerMeshAxisSpmdTypesArg | MeshLike, *, inplace: bool = False
) -> torch.Tensor:
    """Relabel `tensor` for another factoring of the same ranks, and return an alias of it.

    `type` is the new axes, or a dict that also says which types to expect on them.
    """
    require_tensor(tensor, "reinterpret_mesh")
    target: Any = type
    expected = normalize_local_type(target) if hasattr(target, "items") else None
    axes = to_mesh(target).axes if expected is None else tuple(expected)
    scope, before = current_scope(), memory.type_of(tensor)
    after, error = UNKNOWN, None
    try:
        if before is None:
            raise Conflict(Code.MISSING_TYPE, "`{op}` takes {0}, which has no type", culprits=[0])
        is_global = scope.is_global if scope.session and not scope.paused else lambda _: False
        after = move_to_mesh(before, axes, is_global, expected)
    except Conflict as conflict:
        error = None if scope.absent else blame(conflict, "reinterpret_mesh", tensor)
    if error is not None:
        if before is not None and before.open:
            after = TensorType.of(expected or {}, open=True)
        elif before is not None or scope.phase in (Phase.PROGRAM, Phase.REPLAYED):
            _fail(error, tensor)
    with DisableTorchFunction():
        result = tensor if inplace else tensor.view_as(tensor)
    memory.stamp(result, after, Origin("moved between meshes"))
    if inplace and memory.is_parameter(tensor):
        memory.pin(tensor, after)
    if Tracing.enabled:
        log_types("reinterpret_mesh", [before], after)
    return result
