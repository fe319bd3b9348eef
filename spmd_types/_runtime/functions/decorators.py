"""One-line declarations for the common autograd Functions. Each writes a `spmd_typecheck`."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed import ProcessGroup

from ..._core.axis_types import PerMeshAxisSpmdType, Shard, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, SpmdTypeError, refusal
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.equations import Equation, LinearIn, dim_map, linear_groups, parse_equation
from ..._core.rules.moves import Move
from ..._core.rules.transitions import redistribution
from ..._torch.arguments import tensors_in
from ..._torch.private import DisableTorchFunction
from ..mesh.axes import Backend, DeviceMeshAxis, normalize_axis
from ..specs import require_type
from .registry import require_function
from .rules import ignore, output, resolve_shard, type_equation, type_move
from .typecheck_method import forward_signature

_Class = TypeVar("_Class", bound=type)
_Arguments = Mapping[str, Any]


def typed_collective(
    axis: DeviceMeshAxis | Callable[..., DeviceMeshAxis],
    *,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
) -> Callable[[_Class], _Class]:
    """Declare that a Function takes its tensor from `src` to `dst`, as `redistribute` would.

    `axis` is an axis, the name of the parameter of `forward` that holds one, or a function that
    returns one and whose required parameters are among those of `forward`.
    """
    require_type(src, "typed_collective: `src`")
    require_type(dst, "typed_collective: `dst`")
    is_axis = isinstance(axis, (str, MeshAxis, ProcessGroup)) or hasattr(axis, "__mesh_axis__")
    if isinstance(axis, type) or not (is_axis or callable(axis)):
        raise TypeError(
            "typed_collective: `axis` must be a name, a ProcessGroup, a MeshAxis or a function "
            f"that returns one, got {axis!r}"
        )

    def declare(cls: _Class) -> _Class:
        require_function(cls, "typed_collective")
        find_axis = _axis_finder(cls, axis, is_axis)

        def spmd_typecheck(result: Any, /, **arguments: Any) -> None:
            group = find_axis(arguments)
            # As everywhere in torch.distributed, None is the default group.
            resolved = normalize_axis(Backend.dist.group.WORLD if group is None else group)
            for x, out in _moved_pairs(cls, arguments, result):
                with DisableTorchFunction():
                    move = _observed_move(cls, resolved, src, dst, x.shape, out.shape)
                output(out, type_move(cls.__name__, x, move, shares_vary=True))

        return _install(cls, spmd_typecheck)

    return declare


def _install(cls: _Class, hook: Callable[..., None]) -> _Class:
    cls.spmd_typecheck = staticmethod(hook)  # type: ignore[attr-defined]
    return cls


def _axis_finder(cls: type, axis: Any, is_axis: bool) -> Callable[[_Arguments], Any]:
    parameters = forward_signature(cls).positional
    if is_axis:
        if isinstance(axis, str) and axis in parameters:
            return lambda arguments: arguments[axis]
        return lambda _: axis
    try:
        wanted = list(inspect.signature(axis).parameters.values())
    except ValueError:  # A builtin, such as `partial(dict.get, ...)`, may have no signature.
        wanted = []
    required = [
        p
        for p in wanted
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    for parameter in required:
        if parameter.name not in parameters or parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(
                f"typed_collective: the `axis` function needs `{parameter.name}`, which it cannot "
                f"take by name from {cls.__name__}.forward({', '.join(parameters)})"
            )
    return lambda arguments: axis(**{p.name: arguments[p.name] for p in required})


def _moved_pairs(
    cls: type, arguments: _Arguments, result: Any
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    inputs, outputs = list(tensors_in(arguments)), list(tensors_in(result))
    spare = inputs[len(outputs) :]
    with DisableTorchFunction():
        fits = 0 < len(outputs) <= len(inputs) and not any(x.requires_grad for x in spare)
    if not fits:
        raise refusal(
            Code.BAD_DECLARATION,
            f"`{cls.__name__}` is declared by typed_collective, which pairs each tensor argument "
            f"with an output, but it takes {len(inputs)} and returns {len(outputs)}",
            help="write a `spmd_typecheck` for it",
        )
    ignore(spare)  # Such as split sizes.
    return list(zip(inputs, outputs, strict=False))


def _observed_move(
    cls: type,
    axis: MeshAxis,
    src: PerMeshAxisSpmdType,
    dst: PerMeshAxisSpmdType,
    before: Sequence[int],
    after: Sequence[int],
) -> Move:
    """The call that takes a tensor of shape `before` to one of shape `after`."""
    src = resolve_shard(src, len(before), f"`src` of `{cls.__name__}`")
    dst = resolve_shard(dst, len(after), f"`dst` of `{cls.__name__}`")
    move = Move(redistribution(src, dst), axis, src, dst)
    if src is V and len(after) == len(before) + 1:
        return move._replace(inserted_dim=_extra_dim(after, before))
    if dst is V and len(before) == len(after) + 1:
        return move._replace(removed_dim=_extra_dim(before, after))
    if len(before) == len(after) and not _resizes_another_dim(move, before, after):
        return move
    raise refusal(
        Code.BAD_DECLARATION,
        f"`{cls.__name__}` is declared to go from src={src!r} to dst={dst!r}, "
        f"but takes a tensor of shape {list(before)} to one of shape {list(after)}",
        help="S(d) joins or cuts dim d; V may add or remove one dim",
        axis=axis,
    )


def _extra_dim(longer: Sequence[int], shorter: Sequence[int]) -> int:
    dims = range(len(longer))
    return next((d for d in dims if (*longer[:d], *longer[d + 1 :]) == tuple(shorter)), 0)


def _resizes_another_dim(move: Move, before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a dim was joined or cut, and it is not one that the declaration names."""
    named = {side.dim for side in (move.src, move.dst) if isinstance(side, Shard)}
    if not named or V in (move.src, move.dst):
        return False
    changed = {dim for dim, size in enumerate(before) if size != after[dim]}
    return bool(changed) and changed.isdisjoint(named)


def typed_kernel(equation: str, *, linear_in: LinearIn = ()) -> Callable[[_Class], _Class]:
    """Declare that a Function computes locally, with dims that follow `equation`.

    It has a term for each tensor argument and output, in order; a term whose argument is None is
    skipped. `linear_in` is as in `rules.einsum`, but an operand may be in several of its tuples.
    """
    parsed = parse_equation(equation)
    linear = linear_groups(linear_in, len(parsed.inputs), may_overlap=True)

    def declare(cls: _Class) -> _Class:
        require_function(cls, "typed_kernel")
        signature = forward_signature(cls)
        if signature.rest is None and len(parsed.inputs) > len(signature.positional):
            raise TypeError(
                f"typed_kernel: {equation!r} has {len(parsed.inputs)} inputs, more than "
                f"{cls.__name__}.forward({', '.join(signature.positional)}) takes"
            )

        def spmd_typecheck(result: Any, /, **arguments: Any) -> None:
            _type_kernel(cls, parsed, linear, arguments, result)

        return _install(cls, spmd_typecheck)

    return declare


def _type_kernel(
    cls: type,
    equation: Equation,
    linear: Sequence[frozenset[int]],
    arguments: _Arguments,
    result: Any,
) -> None:
    given = _match_terms(cls, equation, arguments)
    outputs = _match_outputs(cls, equation, result)
    names, operands = zip(*given.values(), strict=True)
    position = {term: at for at, term in enumerate(given)}
    groups = tuple(frozenset(position[t] for t in group if t in position) for group in linear)
    # An operand that takes no part in a sum may be a bias, unless it is declared to be a factor.
    addends = frozenset(at for at in position.values() if {at} not in groups)
    equation = _with_inputs(equation, list(given))
    for at, out in enumerate(outputs):
        if out is not None:
            output(out, type_equation(cls.__name__, equation, groups, operands, at, names, addends))


def _with_inputs(equation: Equation, terms: Sequence[int]) -> Equation:
    return equation._replace(inputs=tuple(equation.inputs[term] for term in terms))


def _match_terms(
    cls: Any, equation: Equation, arguments: _Arguments
) -> dict[int, tuple[str, torch.Tensor]]:
    """The name and value of the argument for each input term, unless that is None."""
    signature = forward_signature(cls)
    flat = [(name, arguments[name]) for name in signature.positional]
    if signature.rest is not None:
        flat += [(f"{signature.rest}[{i}]", x) for i, x in enumerate(arguments[signature.rest])]
    tensors = [at for at, (_, value) in enumerate(flat) if isinstance(value, torch.Tensor)]
    absent = len(equation.inputs) - len(tensors)
    if absent == 0:
        return dict(enumerate(flat[at] for at in tensors))
    nones = [at for at, (_, value) in enumerate(flat) if value is None]
    if not tensors or not 0 < absent <= len(nones):
        raise _miscount(cls, equation, "input", f"is given {len(tensors)}")
    # Some Nones are not absent tensors. Go by the annotations, then by which terms fit.
    hints = getattr(cls.forward, "__annotations__", {})
    nones.sort(key=lambda at: "Tensor" not in str(hints.get(flat[at][0], "Tensor")))
    with DisableTorchFunction():
        ndims = tuple(flat[at][1].ndim for at in tensors)

    def terms_if(skipped: Sequence[int]) -> list[int]:
        return [term for term, at in enumerate(sorted([*tensors, *skipped])) if at in tensors]

    terms = terms_if(nones[:absent])
    for choice in map(terms_if, itertools.combinations(nones, absent)):
        with contextlib.suppress(Conflict):
            dim_map(_with_inputs(equation, choice), ndims)
            terms = choice
            break
    return {term: flat[at] for term, at in zip(terms, tensors, strict=True)}


def _match_outputs(cls: type, equation: Equation, result: Any) -> list[torch.Tensor | None]:
    items = result if isinstance(result, (tuple, list)) else [result]
    tensors: list[torch.Tensor | None] = [x for x in items if isinstance(x, torch.Tensor)]
    for outputs in (tensors, [x for x in items if x is None or isinstance(x, torch.Tensor)]):
        if len(outputs) == len(equation.outputs):
            return outputs
    raise _miscount(cls, equation, "output", f"returns {len(tensors)}")


def _miscount(cls: type, equation: Equation, side: str, found: str) -> SpmdTypeError:
    terms = equation.inputs if side == "input" else equation.outputs
    return refusal(
        Code.BAD_DECLARATION,
        f"`{cls.__name__}` is declared as `{equation}`, with {len(terms)} {side} term(s), "
        f"but {found} tensor(s)",
    )
