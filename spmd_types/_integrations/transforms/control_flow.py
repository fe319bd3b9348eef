"""The rules for `cond`, `while_loop`, `map`, `scan` and `associative_scan`.

Each takes the op's own arguments, traces the bodies, and returns fake results with their types.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._core.axis_types import V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict, refusal
from ..._core.mesh_axis import MeshAxis, axis_label
from ..._core.rules.sharding import DimMap, Whole, propagate
from ..._torch.arguments import tensors_in
from ..._torch.functorch import requires_grad
from .. import sdk
from ..sdk import Scope
from .branch_types import joined_type
from .higher_order import rule_for_op
from .mapped_dims import MappedDim, with_dim, without_dim
from .trace_body import BodyEffects, check_backwards, stand_in

_MOST_ITERATIONS = 256
"""Types that pass from one carried value to the next settle in one iteration for each."""

_Body = Callable[..., Any]


def _call(body: _Body, *args: Any) -> Any:
    with sdk.live_mode():
        return body(*args)


def _joined(op: str, trees: Sequence[Any], predicates: Sequence[Any] = ()) -> Any:
    """Stands for whichever of `trees` the predicates pick. It has the structure of the last."""
    scope, deciding = sdk.current_scope(), tensors_in(predicates)

    def join(*leaves: Any) -> Any:
        choices = tensors_in(leaves)
        if not choices:
            return leaves[-1]
        typ = joined_type(scope, op, choices, deciding, differentiable=torch.is_grad_enabled())
        return stand_in(choices[-1], typ, tracked=any(map(requires_grad, choices)))

    joined = [join(*leaves) for leaves in zip(*map(pytree.tree_leaves, trees), strict=True)]
    return pytree.tree_unflatten(joined, pytree.tree_structure(trees[-1]))


def _copied(values: Sequence[Any]) -> list[Any]:
    return [stand_in(x, sdk.read(x)) if isinstance(x, Tensor) else x for x in values]


def _iterate(start: Sequence[Any], step: Callable[..., Any]) -> list[Any]:
    """What `step` returns for `start`, then for that, and so on until the types repeat."""
    results: list[Any] = []
    seen, state = set(), list(start)
    for _ in range(_MOST_ITERATIONS):
        key = tuple((sdk.read(x), requires_grad(x)) for x in state)
        if key in seen:
            return results
        seen.add(key)
        results.append(step(*_copied(state)))
        state = pytree.tree_leaves(results[-1])
    raise RuntimeError(f"the carried types still change after {_MOST_ITERATIONS} iterations")


def _require_in_step(op: str, effects: BodyEffects, predicates: Sequence[Any]) -> None:
    """The ranks of an axis on which a predicate varies do not run the same bodies."""
    scope = sdk.current_scope()
    varying = {
        axis: predicate
        for predicate in tensors_in(predicates)
        for axis, kind in sdk.relied_on(scope, sdk.seen_on_mesh(scope, predicate)).axes.items()
        if kind is V
    }
    for axis, predicate in varying.items():
        for name, group, site in effects.exchanges:
            if group.size() > 1 and not MeshAxis.isorthogonal(axis, group):
                label = axis_label(axis)
                error = refusal(
                    Code.SKIPPED_COLLECTIVE,
                    f"{name} over `{axis_label(group)}` is inside a `{op}` whose predicate "
                    f"is V on `{label}`",
                    notes=[
                        f"the predicate is {sdk.describe(predicate)}",
                        "only some ranks would make the call, and the job would hang",
                    ],
                    help=f"reduce the predicate over `{label}` first, so that all ranks agree",
                    axis=axis,
                    location=site and site.location(),
                )
                sdk.fail(scope, error)
                break
    for target in effects.written.values() if varying else ():
        _write_on_some_ranks(scope, op, target, list(varying))


def _write_on_some_ranks(scope: Scope, op: str, target: Tensor, axes: Sequence[MeshAxis]) -> None:
    if (before := sdk.read(target)) is not None:
        sdk.check_write(scope, op, target, before.firm().with_axes(dict.fromkeys(axes, V)))


@rule_for_op("cond")
def _cond(effects: BodyEffects, pred: Any, if_true: _Body, if_false: _Body, operands: Any) -> Any:
    def branch(body: _Body) -> Any:
        # The real tensors show the body's writes, but must stay out of its graph.
        tracked = torch.is_grad_enabled()
        given = pytree.tree_map(
            lambda x: stand_in(x, sdk.read(x)) if tracked and requires_grad(x) else x, operands
        )
        return _call(body, *given)

    results = [branch(if_true), branch(if_false)]
    check_backwards(effects)
    _require_in_step("cond", effects, [pred])
    return _joined("cond", results, [pred])


@rule_for_op("while_loop")
def _while_loop(effects: BodyEffects, test: _Body, body: _Body, carried: Any, extra: Any) -> Any:
    predicates = []

    def step(*state: Any) -> Any:
        predicates.append(_call(test, *state, *extra))
        return _call(body, *state, *extra)

    results = _iterate(carried, step)
    check_backwards(effects)
    _require_in_step("while_loop", effects, predicates)
    return _joined("while_loop", [carried, *results], predicates)


@rule_for_op("map_impl")
def _map(effects: BodyEffects, body: _Body, xs: Sequence[Tensor], extra: Any) -> Any:
    mapped = MappedDim(sdk.current_scope(), "map", [(x, 0) for x in xs])
    items = [stand_in(x, typ, x.shape[1:]) for x, typ in zip(xs, mapped.item_types, strict=True)]
    with mapped.in_body():
        result = _call(body, *items, *extra)
    length = xs[0].shape[0]
    return pytree.tree_map_only(
        Tensor, lambda y: stand_in(y, mapped.stacked(y, 0), (length, *y.shape)), result
    )


def _items(op: str, xs: Sequence[Tensor]) -> list[Tensor]:
    """One item of each of `xs`, for an op that needs all of them in order."""
    scope, items = sdk.current_scope(), []
    for x in xs:
        typ = sdk.seen_on_mesh(scope, x)
        axes = [axis for axis in (typ.spec[0] if typ and typ.spec else ()) if scope.is_global(axis)]
        whole = Whole("each rank would start again from its own first item")
        try:
            propagate(DimMap([[whole] * x.ndim], []), [typ], axes)
        except Conflict as conflict:
            sdk.refuse(scope, conflict, op, [x])
        items.append(stand_in(x, typ and without_dim(typ, 0), x.shape[1:]))
    return items


def _stacked(tree: Any, length: int) -> Any:
    def stack(item: Tensor) -> Tensor:
        typ = sdk.type_of(item)
        return stand_in(item, typ and with_dim(typ, item.ndim, 0), (length, *item.shape))

    return pytree.tree_map_only(Tensor, stack, tree)


@rule_for_op("scan")
def _scan(effects: BodyEffects, combine: _Body, init: Any, xs: Sequence[Tensor], extra: Any) -> Any:
    items, outputs = _items("scan", xs), []

    def step(*carry: Any) -> Any:
        # The body of an exported graph returns one flat list.
        result = _call(combine, *carry, *_copied(items), *extra)
        outputs.append(result)
        return pytree.tree_leaves(result)[: len(init)]

    _iterate(init, step)
    leaves, structure = pytree.tree_flatten(_joined("scan", outputs))
    stacks = _stacked(leaves[len(init) :], xs[0].shape[0])
    return pytree.tree_unflatten([*leaves[: len(init)], *stacks], structure)


@rule_for_op("associative_scan")
def _associative_scan(
    effects: BodyEffects, combine: _Body, xs: Sequence[Tensor], extra: Any
) -> Any:
    def step(*partial: Any) -> Any:
        combined = _call(combine, *partial, *_copied(partial), *extra)
        return _joined("associative_scan", [partial, combined])

    return _stacked(_iterate(_items("associative_scan", xs), step)[-1], xs[0].shape[0])
