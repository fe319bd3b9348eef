"""A backward pass, from the one place that every way of starting one goes through."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from ..._core.axis_types import R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import Conflict
from ..._core.mesh_axis import MeshAxis
from ..._core.rules.local import missing_type, mixed_gradient
from ..._core.tensor_type import UNKNOWN, TensorType
from ..._runtime import memory
from ..._runtime.control import is_checking
from ..._runtime.scope import Phase, Scope, current_scope, enter
from ..._runtime.tags import Origin, Transient, is_dtensor, own_type
from ..._torch.frames import frame_at
from ..._torch.functorch import is_wrapper
from ..._torch.private import AccumulateGrad, DisableTorchFunction, in_backward, node_number
from ..errors import refuse
from ..memory.untracked import HiddenWrite, hidden_write_behind
from ..mode import live_mode
from ..operands import fresh_alias, notify_watches, on_mesh, read, relied_on
from ..own_losses import note_loss
from ..session import session_of
from ..verdict import doubts
from ..verdict.gaps import Gap, Gaps, add, sighted
from ..verdict.trails import trail_of
from ..verdict.updates import certain_axes, note_versions, placed_axes
from . import gradients
from .gradients import (
    Pending,
    accumulated,
    after_hook,
    current_gradient,
    gradient_type,
    misfits,
)
from .hooks import handed_back, typed_gradient

IMPLICIT: Final = "_spmd_implicit_seed"
"""Set on the ones that PyTorch makes for a loss that was given no gradient."""

_WRAPPED: Final = "_spmd_wrapped"


class LeafGradient:
    """Follows the gradient of one leaf through its hooks and into `.grad`."""

    def __init__(self, tensor: Tensor, expected: TensorType, origin: Origin) -> None:
        self.tensor, self.expected, self.origin = tensor, expected, origin
        self.share = expected
        """The type of the gradient that is on its way."""

    def checked_hook(self, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def checked(grad: Any) -> Any:
            scope = current_scope()
            if scope.backward is None or grad is None:
                return hook(grad)
            given = typed_gradient(grad, self.share)
            result = hook(given)
            self.share = after_hook(scope, self.share, given if result is None else result)
            return handed_back(result, [given], [grad])

        return checked

    def before_accumulating(self, grads: Sequence[Tensor | None]) -> None:
        share, self.share = self.share, self.expected
        if grads[0] is not None:
            with DisableTorchFunction():
                old = current_gradient(self.tensor)
            for axis in old.mixed if old and current_scope().backward else ():
                if old and old.axes[axis] is R:  # It was summed, and has not been divided.
                    grad = gradients.gradient_of(self.tensor)
                    refuse(current_scope(), mixed_gradient(0, axis), "backward()", [grad])
            typ = accumulated(old, share) if current_scope().backward else UNKNOWN
            gradients.pending[id(self.tensor)] = Pending(self.tensor, typ, self.origin)


leaves: Final[dict[int, LeafGradient]] = {}
"""The leaves of the passes that are running, by address. A nested pass shares its parent's."""


class BackwardPass:
    def __init__(self, roots: Sequence[Any]) -> None:
        self.edges: dict[Any, list[Any]] = {x: [] for x in map(_node_of, roots) if x is not None}
        """For each node, those to which it sends gradients."""
        found = list(self.edges.items())
        for node, edges in found:
            for following, _ in node.next_functions:
                if following is not None:
                    edges.append(following)
                    if following not in self.edges:
                        found.append((following, self.edges.setdefault(following, [])))
        self.accumulators: list[Any] = [x for x in self.edges if type(x) is AccumulateGrad]
        self._consumers: dict[Any, list[Any]] = {}

    def consumers_of(self, node: Any) -> list[Any]:
        """The nodes that send a gradient to `node`."""
        if not self._consumers:
            for consumer, edges in self.edges.items():
                for following in edges:
                    self._consumers.setdefault(following, []).append(consumer)
        return self._consumers.get(node, [])


def _node_of(root: Any) -> Any:
    if not isinstance(root, Tensor):
        return getattr(root, "node", None)
    has_edge = root.requires_grad and root.layout is torch.strided and not is_wrapper(root)
    if root.grad_fn is None and has_edge:
        return torch.autograd.graph.get_gradient_edge(root).node
    return root.grad_fn


def run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands for the engine's `run_backward`."""
    scope = current_scope()
    if scope.session is None:
        return run(*args, **kwargs)
    names = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")
    given = dict(zip(names, args, strict=False)) | kwargs
    start = functools.partial(_run_in_session, given, lambda: run(*args, **kwargs))
    for observer in reversed(session_of(scope).listeners("around_backward")):
        start = functools.partial(observer.around_backward, given["tensors"], start)
    if scope.session.in_backward is not None:
        return start()
    scope.session.in_backward = threading.get_ident(), frame_at(0)
    try:
        return start()
    finally:
        scope.session.in_backward = None


def _run_in_session(given: dict[str, Any], run: Callable[[], Any]) -> Any:
    scope, roots = current_scope(), given["tensors"]
    session = session_of(scope)
    is_nested = scope.backward is not None or in_backward()
    with DisableTorchFunction():
        for root in roots:
            note_loss(root)
    session.notify(scope, "before_backward", roots)
    if not is_nested and _began_while_away(scope, roots):
        session.unverified("backward follows a forward from an unchecked step")
    elif scope.memo is not None and is_checking(scope) and scope.phase is not Phase.FORWARD:
        if session.check_backward:
            result = _run_checked(scope, given, run)
            session.notify(scope, "after_backward", roots)
            return result
        session.unverified("backward is not checked")
    elif scope.phase is not Phase.FORWARD and not is_nested:
        session.unverified("backward runs while checking is paused")
    seen = live_mode() if session.watches_collectives else contextlib.nullcontext()
    # The gradients that `autograd.grad` returns have no type, which is all that need be said.
    doubt = doubts.UNSEEN_BACKWARD if session.check_backward else doubts.BACKWARD_OFF
    with contextlib.ExitStack() as stack:
        with DisableTorchFunction():
            if given.get("accumulate_grad"):
                _follow_trails(scope, BackwardPass(roots), sighted(Gap(doubt)), stack)
        with enter(scope.replace(paused=True, backward=None)), seen:
            result = run()
    session.notify(scope, "after_backward", roots)
    return result


def _began_while_away(scope: Scope, roots: Sequence[Any]) -> bool:
    """If so, what it will do is not known: DDP, for one, decides that in forward."""
    schedule = session_of(scope).schedule
    if schedule is None or not schedule.made_while_away:
        return False
    with DisableTorchFunction():
        return any(node_number(x) in schedule.made_while_away for x in BackwardPass(roots).edges)


def _run_checked(scope: Scope, given: dict[str, Any], run: Callable[[], Any]) -> Any:
    roots, inputs = given["tensors"], given.get("inputs") or ()
    with contextlib.ExitStack() as stack:
        with DisableTorchFunction():
            if memory.tracked:
                for root in roots:
                    notify_watches([root], [root] if isinstance(root, Tensor) else [])
            backward = BackwardPass(roots)
            starts = list(zip(roots, given["grad_tensors"], strict=False))
            at_start: Gaps = {}
            if HiddenWrite.alive and _is_reduced_for_the_log(scope, backward, roots):
                starts, at_start = [], sighted(Gap(doubts.REDUCED_LOSS))
            elif HiddenWrite.alive and _refuse_hidden_writes(scope, backward, bool(inputs), stack):
                starts = []  # The loss has its type from the write that was refused.
            for root, seed in starts:
                if isinstance(root, Tensor) and isinstance(seed, Tensor):
                    add(at_start, _check_start(scope, root, seed))
            _follow_trails(scope, backward, at_start, stack)
            stack.enter_context(_following_leaves(scope, backward))
        with enter(scope.replace(phase=Phase.BACKWARD, call=None, backward=backward)), live_mode():
            result = run()
        if given.get("accumulate_grad") or not isinstance(result, tuple):
            return result
        return tuple(map(lambda x, grad: _typed_result(scope, x, grad), inputs, result))


def _follow_trails(
    scope: Scope, backward: BackwardPass, at_start: Gaps, stack: contextlib.ExitStack
) -> None:
    note_versions(scope, (node.variable for node in backward.accumulators))
    stack.enter_context(session_of(scope).ledger.following(backward.edges, at_start))


def _typed_result(scope: Scope, x: Any, grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    if not isinstance(x, Tensor):  # An edge, which may lead to a leaf.
        x = getattr(x.node, "variable", None)
    with DisableTorchFunction():
        typ = gradient_type(scope, read(x) if isinstance(x, Tensor) else None)
    leaf = leaves.get(id(x))
    if leaf is not None:
        typ, leaf.share = leaf.share, leaf.expected
    return fresh_alias(grad, typ, Origin("computed as a gradient"))


@contextlib.contextmanager
def _following_leaves(scope: Scope, backward: BackwardPass) -> Iterator[None]:
    origin = Origin("left by backward")
    mine: list[tuple[Tensor, Any, dict[Any, Any], dict[Any, tuple[Any, Any]]]] = []
    try:
        for node in backward.accumulators:
            tensor = node.variable
            if id(tensor) in leaves or own_type(tensor) is None:
                continue
            leaf = leaves[id(tensor)] = LeafGradient(
                tensor, gradient_type(scope, read(tensor)), origin
            )
            # Hooks are wrapped now, and not when registered, which may have been before checking.
            hooks = tensor._backward_hooks or {}
            wrapped = {key: (hook, leaf.checked_hook(hook)) for key, hook in hooks.items()}
            hooks.update({key: checked for key, (_, checked) in wrapped.items()})
            mine.append((tensor, node.register_prehook(leaf.before_accumulating), hooks, wrapped))
        yield
    finally:
        for tensor, handle, hooks, wrapped in mine:
            handle.remove()
            del leaves[id(tensor)]
            gradients.settle(tensor)
            for key, (hook, checked) in wrapped.items():
                if hooks.get(key) is checked:
                    hooks[key] = hook


def _is_reduced_for_the_log(scope: Scope, backward: BackwardPass, roots: Sequence[Any]) -> bool:
    """As in `all_reduce(loss); loss /= world`, where no type says which loss is meant."""
    writes = set(filter(None, map(hidden_write_behind, backward.edges)))
    if scope.strict or not session_of(scope).ambient or len(writes) != 1 or len(roots) != 1:
        return False
    write = writes.pop()
    return write.is_of_untyped_scalar and write.is_only_scaled_to(_node_of(roots[0]))


def _refuse_hidden_writes(
    scope: Scope, backward: BackwardPass, partial: bool, stack: contextlib.ExitStack
) -> bool:
    """Whether one was refused now. A `partial` pass refuses those that it reaches, later."""
    writes = {node: write for node in backward.edges if (write := hidden_write_behind(node))}
    if partial:
        for node, write in writes.items():
            stack.callback(node.register_prehook(lambda _, w=write: w.refuse(scope)).remove)
        return False
    for write in dict.fromkeys(writes.values()):
        write.refuse(scope)
    return bool(writes)


def _check_start(scope: Scope, root: Tensor, seed: Tensor) -> Gaps:
    """What is in doubt at the start is so for every leaf."""
    session = session_of(scope)
    if is_dtensor(root):
        return {} if scope.follows else sighted(Gap(known=placed_axes(root)))
    # The tensor's own type, since reducing an alias of a loss for logging leaves its graph alone.
    typ = own_type(root)
    try:
        if IMPLICIT in seed.__dict__:
            verified = _check_loss(scope, root, typ)
        else:
            verified = _check_seed(scope, typ, seed)
    except Conflict as conflict:
        refuse(scope, conflict, "backward", [root, seed], is_traced=True)
        return sighted(Gap(code=conflict.code.id))
    if not verified and not scope.follows:
        session.unverified("backward starts from a value or a gradient of unknown type")
    if scope.follows:
        return {}
    if typ is None and root.grad_fn is not None:
        return sighted(Gap(doubts.UNSEEN_FORWARD))
    known = certain_axes(typ, relying=scope.strict)
    gaps = sighted(Gap(known=known))
    if IMPLICIT not in seed.__dict__ and not (given := read(seed) or UNKNOWN).is_zero:
        gaps |= sighted(Gap(doubts.UNTYPED_SEED, known=certain_axes(given, relying=scope.strict)))
    return gaps


def _check_loss(scope: Scope, loss: Tensor, typ: TensorType | None) -> bool:
    # A Function that was applied while checking was paused has been noted as unverified.
    if typ is None and not isinstance(loss.grad_fn, torch.autograd.function.BackwardCFunction):
        if scope.strict and not scope.follows:
            raise Conflict(
                Code.MISSING_TYPE,
                "backward starts from {0}, which has no type",
                culprits=[0],
                help="compute it with checking on, or declare it: assert_type(loss, {{axis: P}})",
            )
        return False
    with contextlib.suppress(Conflict):
        typ = on_mesh(scope, typ or UNKNOWN)
    typ = relied_on(scope, typ)
    for axis, kind in typ.axes.items():
        if kind is R or (kind is V and not _is_reduced_by_wrapper(scope, loss, axis)):
            raise _bad_loss(typ, axis)
    missing = [axis for axis in scope.mesh_axes if axis not in typ.axes]
    if missing and scope.strict and not (typ.open or scope.follows):
        raise missing_type(0, missing[0])
    return not missing and not (typ.open and not typ.axes)


class _Wrapped(Transient):
    __slots__ = ("axis",)

    def __init__(self, axis: MeshAxis) -> None:
        self.axis = axis


def note_wrapped(parameter: Tensor, axis: MeshAxis) -> None:
    """Remember, for a backward in a later block, that DDP or FSDP reduces this gradient."""
    parameter.__dict__[_WRAPPED] = _Wrapped(axis)
    trail_of(parameter).reduced_over = axis


def _is_reduced_by_wrapper(scope: Scope, loss: Tensor, axis: MeshAxis) -> bool:
    if any(axis <= reduced for reduced in session_of(scope).reduced_axes):
        return True
    notes = (getattr(node.variable, _WRAPPED, None) for node in BackwardPass([loss]).accumulators)
    return any(isinstance(note, _Wrapped) and axis <= note.axis for note in notes)


def _bad_loss(typ: TensorType, axis: Any) -> Conflict:
    message = f"backward starts from {{0}}, which is {typ.label(axis)} on `{{axis}}`"
    if typ.axes[axis] is R:
        return Conflict(
            Code.BAD_LOSS,
            message,
            axis,
            [0],
            why=f"every rank would count it, so gradients would be {axis.size()} times too large",
            help='reduce it with all_reduce(x, "{axis}", dst=I); if it never varied on `{axis}`, '
            "declare what it comes from I instead of R",
        )
    return Conflict(
        Code.BAD_LOSS,
        message,
        axis,
        [0],
        why="each rank has its own value, and nothing says which loss is meant",
        help='if it is their sum, say so: reinterpret(loss, "{axis}", src=V, dst=P)',
    )


def _check_seed(scope: Scope, typ: TensorType | None, seed: Tensor) -> bool:
    expected = gradient_type(scope, typ)
    wrong = misfits(scope, expected, seed)
    for axis, wanted, found in wrong or ():
        raise Conflict(
            Code.BAD_SEED,
            f"backward is given {{1}}, which is {found!r} on `{{axis}}`, as the gradient of {{0}}, "
            f"which must be {wanted!r}",
            axis,
            [0, 1],
            why=(wrong or [])[0].why,
            help=f'pass it through redistribute(grad, "{{axis}}", src={found!r}, dst={wanted!r})',
        )
    return wrong is not None and bool(expected.axes)
