"""Comparing what the ranks compute, joined as declared, with the kernel on the full tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from ..._checker import typecheck
from ..._core.axis_types import V
from ..._core.diagnostics.errors import SpmdTypeError
from ..._core.mesh_axis import MeshAxis, axis_label
from ..._core.tensor_type import EMPTY, TensorType
from ..._runtime.annotations.tensors import declare
from ..._runtime.control import no_typecheck
from ..._runtime.functions.registry import require_function
from ..._runtime.functions.typecheck_method import (
    apply_hook,
    bind_forward_args,
    forward_signature,
    hook_kwargs,
    hook_shape,
    run_typecheck,
)
from ..._runtime.mesh.fake import mesh_size
from ..._runtime.scope import Phase, Scope, current_scope, enter
from ..._runtime.tags import is_dtensor
from ..._torch.arguments import tensors_in
from ..assembly import Contradiction, RankValue, assemble, cut
from .placements import candidates, resolve_placement
from .ranks import LocalTensorRanks, Output, Ranks
from .report import RuleCheckError, RuleCheckRejection, RuleCheckReport

MOST_RANKS = 1024


def rulecheck(
    cls: type[torch.autograd.Function],
    args: Sequence[object],
    placements: Mapping[str, object] | None = None,
    *,
    mesh: Mapping[str, int] | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    local_tensor_mode: bool = False,
) -> RuleCheckReport | None:
    """Test the declaration of `cls` against what its `forward` computes from `args`.

    Tensors are full size, and a string that names an axis of `mesh` stands for its group. Checks
    the one layout in `placements`, or else tries them all and returns a report.
    """
    require_function(cls, "rulecheck")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"rulecheck: `args` must be a tuple of arguments, got {type(args).__name__}"
        )
    if placements is not None and (mesh is None or not isinstance(placements, Mapping)):
        raise TypeError(
            "rulecheck: `placements` must be a dict by parameter name, and needs `mesh`"
        )
    sizes = _sizes(mesh, args, local_tensor_mode)
    make_ranks = LocalTensorRanks if local_tensor_mode else Ranks
    # The caller may be checking, with a mesh and a way to handle errors of its own.
    with enter(Scope()):
        trial = _Trial(cls, args, make_ranks(sizes), rtol, atol)
        trial.run_unsharded(make_ranks(dict.fromkeys(sizes, 1)))
        with trial.ranks.started():
            if placements is None:
                return trial.check_all()
            trial.check_one(placements)
    return None


def _sizes(
    mesh: Mapping[str, int] | None, args: Sequence[Any], local_tensor_mode: bool
) -> Mapping[str, int]:
    strings = list(dict.fromkeys(arg for arg in args if isinstance(arg, str)))
    if mesh is None:
        if len(strings) > 1:
            raise TypeError(f"rulecheck needs `mesh` to tell which of {strings} name its axes")
        mesh = dict.fromkeys(strings or ["shard"], 2)
    if not isinstance(mesh, Mapping) or not all(isinstance(name, str) for name in mesh):
        raise TypeError(f"rulecheck: `mesh` must map names to sizes, got {mesh!r}")
    if mesh_size(mesh, "rulecheck") > MOST_RANKS:
        raise ValueError(f"rulecheck runs every rank, so `mesh` is limited to {MOST_RANKS} of them")
    if local_tensor_mode and dist.is_initialized():
        raise RuleCheckError(
            "local_tensor_mode=True creates its own process group, but one is initialised already"
        )
    if not local_tensor_mode and (groups := [name for name in strings if name in mesh]):
        raise RuleCheckError(
            f"the argument {groups[0]!r} stands for a process group, which needs "
            "local_tensor_mode=True; if it is only a string, pass a `mesh` with other names"
        )
    return mesh


class _Trial:
    def __init__(
        self, cls: Any, args: Sequence[Any], ranks: Ranks, rtol: float, atol: float
    ) -> None:
        self.cls, self.args, self.ranks, self.rtol, self.atol = cls, args, ranks, rtol, atol
        self.has_hook = hasattr(cls, "spmd_typecheck")
        self.arguments = bind_forward_args(cls, args)
        if self.has_hook:
            hook_kwargs(cls, self.arguments)
        self.names = forward_signature(cls).positional[: len(args)]
        self.tensors: dict[str, torch.Tensor] = {}
        for name, value in self.arguments.items():
            if isinstance(value, torch.Tensor) and name in self.names and not is_dtensor(value):
                self.tensors[name] = value
            elif any(True for _ in tensors_in(value)):
                raise TypeError(
                    f"rulecheck cannot place the tensors in `{name}`: each must be a plain tensor "
                    "that is passed as a parameter of its own"
                )
        if not self.tensors:
            raise TypeError("rulecheck: `args` holds no tensor")

    def run_unsharded(self, one_rank: Ranks) -> None:
        def program(tensors: Mapping[str, torch.Tensor]) -> Any:
            result = self.cls.apply(*self._call_args(tensors, one_rank))
            self.structure = pytree.tree_map_only(torch.Tensor, _blank, result)
            return result

        pieces = {name: cut(x, EMPTY, (), 0) for name, x in self.tensors.items()}
        with one_rank.started():
            self.expected = [held[0] for _, held in one_rank.run(program, pieces)]

    def check_one(self, placement: Mapping[str, Any]) -> None:
        for name in placement:
            if name not in self.arguments:
                raise RuleCheckError(
                    f"`placements` names {name!r}, which {self.cls.__name__}.forward does not take"
                )
        self._check(resolve_placement(placement, self.tensors, self.ranks.named_axes))

    def check_all(self) -> RuleCheckReport:
        report = RuleCheckReport()
        for placement in candidates(self.tensors, self.ranks.sizes):
            try:
                types = resolve_placement(placement, self.tensors, self.ranks.named_axes)
            except RuleCheckError as error:
                report.rejected.append(RuleCheckRejection(placement, str(error)))
                continue
            try:
                self._check(types)
            except SpmdTypeError as error:
                report.rejected.append(RuleCheckRejection(placement, error.diagnostic.message))
            else:
                report.checked.append(placement)
        if not report.checked:
            placement, reason = report.rejected[0]
            raise RuleCheckError(
                f"`{self.cls.__name__}` rejects all {len(report.rejected)} placements, so nothing "
                f"was checked; the first, {placement}, because {reason}"
            )
        return report

    def _check(self, types: Mapping[str, TensorType]) -> None:
        """Raises `SpmdTypeError` if the declaration refuses these types."""
        shown = ", ".join(f"{name}: {typ!r}" for name, typ in types.items())
        case = f"`{self.cls.__name__}` with {shown}"
        asked = self.has_hook and hook_shape(self.cls)[0]
        if asked:
            self._run(types, kernel=False)
        try:
            outputs = self._run(types, kernel=True)
            self._compare(outputs)
        except RuleCheckError as error:
            raise RuleCheckError(f"{case}: {error}") from None
        except Exception as error:
            if not asked and (isinstance(error, SpmdTypeError) or not self.has_hook):
                raise
            if not asked:  # The kernel failed before the hook could refuse.
                self._run(types, kernel=False)
            raise RuleCheckError(
                f"{case}: the declaration accepts this, but running it raised {error!r}"
            ) from error

    def _run(self, types: Mapping[str, TensorType], *, kernel: bool) -> list[Output]:
        def program(tensors: Mapping[str, torch.Tensor]) -> Any:
            args = self._call_args(tensors, self.ranks, types)
            with typecheck(local=False):
                if not self.has_hook:
                    return self.cls.apply(*args)
                if kernel:
                    return run_typecheck(self.cls, self.cls.apply, args)
                self._ask_hook(args)
                return None

        pieces = {
            name: cut(x, types[name], self.ranks.axes, seed)
            for seed, (name, x) in enumerate(self.tensors.items())
        }
        return self.ranks.run(program, pieces)

    def _ask_hook(self, args: Sequence[Any]) -> None:
        if hook_shape(self.cls)[0]:
            with enter(current_scope().replace(phase=Phase.DECLARATION)):
                self.cls.spmd_typecheck(**hook_kwargs(self.cls, bind_forward_args(self.cls, args)))
        else:
            with no_typecheck():
                outputs = pytree.tree_map_only(torch.Tensor, _blank, self.structure)
            apply_hook(self.cls, args, outputs)

    def _call_args(
        self,
        tensors: Mapping[str, torch.Tensor],
        ranks: Ranks,
        types: Mapping[str, TensorType] | None = None,
    ) -> list[Any]:
        args = [ranks.groups.get(arg, arg) if isinstance(arg, str) else arg for arg in self.args]
        for name, tensor in tensors.items():
            if self.tensors[name].requires_grad:
                tensor = tensor.requires_grad_().clone()  # Not a leaf: the kernel may write to it.
            if types is not None:
                declare(tensor, types[name])
            args[self.names.index(name)] = tensor
        return args

    def _compare(self, outputs: Sequence[Output]) -> None:
        if len(outputs) != len(self.expected):
            raise RuleCheckError(
                f"a rank returns {len(outputs)} tensors, the unsharded kernel {len(self.expected)}"
            )
        for at, ((typ, held), expected) in enumerate(zip(outputs, self.expected, strict=True)):
            found = _assemble_output(held, typ or EMPTY, self.ranks.named_axes, f"output {at}")
            what = f"output {at}, put together as {typ!r},"
            if found.shape != expected.shape:
                raise RuleCheckError(
                    f"{what} has shape {list(found.shape)}, but the unsharded kernel gives "
                    f"{list(expected.shape)}"
                )
            dtype = torch.promote_types(found.dtype, expected.dtype)
            found, expected = found.to(dtype), expected.to(dtype)
            wrong = ~torch.isclose(found, expected, self.rtol, self.atol, equal_nan=True)
            if wrong.any():
                index = tuple(wrong.nonzero()[0].tolist())
                raise RuleCheckError(
                    f"{what} differs from the unsharded kernel's in {int(wrong.sum())} of "
                    f"{wrong.numel()} values; at {list(index)} it is {found[index].item():.6g}, "
                    f"not {expected[index].item():.6g}"
                )


def _assemble_output(
    held: Sequence[torch.Tensor], typ: TensorType, named_axes: Mapping[str, MeshAxis], what: str
) -> torch.Tensor:
    """The full tensor that `typ` says the ranks' outputs stand for."""
    names = {axis: name for name, axis in named_axes.items() if axis.size() > 1}
    for axis in {*names, *typ.axes}:
        if axis not in names:
            raise RuleCheckError(
                f"{what} is typed on `{axis_label(axis)}`, which is not in the mesh"
            )
        if typ.known(axis) is None:
            raise RuleCheckError(f"{what} has no type on `{axis_label(axis)}`")
        if typ.axes[axis] is V and axis not in typ.sharded:
            raise RuleCheckError(f"{what} is V on `{axis_label(axis)}`, but has no sharded dim")
    types = {name: typ.axes[axis] for axis, name in names.items() if axis not in typ.sharded}
    shards = {names[a]: typ.sharded[a] for entry in reversed(typ.spec or ()) for a in entry}
    pieces = [RankValue(value, types, shards) for value in held]
    mesh = {name: axis.size() for axis, name in names.items()}
    try:
        return assemble(pieces, mesh, _are_equal, sums_widely=False)
    except Contradiction as misfit:
        axis = named_axes[misfit.axis]
        raise RuleCheckError(
            f"{what} is declared {typ.label(axis)} on `{axis_label(axis)}`, "
            f"but its ranks hold {misfit.shapes or 'different values'}"
        ) from None


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")
