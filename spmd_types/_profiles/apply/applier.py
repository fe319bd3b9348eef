"""Giving a running program the types of its profile, wherever it has stated none itself."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._checker.autograd.function_call import FunctionCall
from ..._checker.autograd.function_rules import Rule
from ..._checker.autograd.hooks import definition_of
from ..._checker.events import Collective
from ..._checker.mode import unchecked
from ..._checker.operands import fresh_alias
from ..._checker.session import session_of
from ..._core.axis_types import I, R, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import diagnose
from ..._core.mesh_axis import MeshAxis, axis_label, flatten_axes
from ..._core.tensor_type import Content
from ..._runtime.memory import is_parameter
from ..._runtime.mesh.current import to_mesh
from ..._runtime.scope import Scope, current_scope
from ..._runtime.tags import Origin, OriginKind, is_dtensor
from ..._torch.functorch import requires_grad
from ..._torch.private import in_backward
from ..files import ProfileError, from_json, load
from ..groups import axis_or_none, coordinate, running_stage
from ..names import call_of, calling_function, content_hash, named_arguments, qualified
from ..observer import PROFILED, Place, ProfileObserver, State, losses_among, stated_axes
from ..profile import (
    EQUAL,
    OF_STAGES,
    WORLD,
    Profile,
    Stage,
    Tree,
    Words,
    anywhere,
    are_rivals,
    joined,
    local,
    look_up,
    of_code,
    only,
)
from ..variables import parameters_in_variables
from ..wrappers import NAMING, SPELLED_NAMING, Naming
from .functions import AppliedCall
from .giving import Shards, give, kind_of, type_on_mesh, with_kinds

_RECORD_AGAIN: Final = "record again: spmd-types verify --nproc N --record FILE SCRIPT"
_MOST_NAMES: Final = 5


class Applier(ProfileObserver):
    follows_later_steps = True

    def __init__(self, profile: object) -> None:
        super().__init__()
        self._profile = _as_profile(profile)
        self._typed: Any = WeakIdKeyDictionary()
        self._said: set[object] = set()
        self._axes: dict[MeshAxis, str | None] = {}
        """The profile's name for each axis of the mesh."""
        self._mesh: object = None
        self._pipeline = min((stage.axis for stage in self._profile.stages), default=None)
        self._stage: Stage | None = None
        """That of this rank, by its place on the pipeline's axis."""
        self._shards = Shards()
        self._calls: list[AppliedCall] = []

    def result(self) -> None:
        """Its findings are the session's."""

    def on_return(self) -> None:
        """Buffers have lost their types."""
        for tensor in [each for each in self._typed if not is_parameter(each)]:
            del self._typed[tensor]

    def _warn(self, code: Code, message: str, advice: str = _RECORD_AGAIN, **more: Any) -> None:
        if message not in self._said:
            self._said.add(message)
            session = session_of(current_scope())
            session.unverified(message)
            session.warn(diagnose(code, message, help=advice, **more))

    def _follow_mesh(self, scope: Scope) -> None:
        if scope.mesh is not None and scope.mesh is self._mesh:
            return
        named = self.groups.axes(scope)
        if scope.mesh is None and named:
            scope.adopt_mesh(to_mesh(named))
        self._mesh, known = scope.mesh, self._profile.axes
        if known == {WORLD}:
            named[WORLD] = flatten_axes(scope.mesh_axes)
        if self._pipeline is not None:
            if (running := running_stage()) and running.axis:
                named[self._pipeline] = running.axis
            if axis := named.get(self._pipeline):
                self._stage = Stage(self._pipeline, coordinate(dist.get_rank(), axis), axis.size())
        self._axes = {
            axis: next((name for name in sorted(known & named.keys()) if axis <= named[name]), None)
            for axis in scope.mesh_axes
        }
        losses = self._on_mesh(joined(self._profile.section("losses").values()))
        self._shards = Shards(frozenset(a for a, words in losses.items() if words - {"I"}))
        for axis in (axis for axis, name in self._axes.items() if name is None):
            self._warn(
                Code.NOT_IN_PROFILE,
                f"the profile knows nothing of the axis `{axis_label(axis)}`",
                "record a run in which every axis has at least 2 ranks",
                notes=[f"its axes are {_listed(sorted(known)) or 'none'}"],
                axis=axis,
            )

    def _on_mesh(self, entry: Tree | None) -> dict[MeshAxis, Words]:
        return {a: (entry or {}).get(name, frozenset()) for a, name in self._axes.items() if name}

    def on_model(self, scope: Scope, root: nn.Module) -> None:
        self._follow_mesh(scope)
        self._type_state(scope, self.state_of(root), type(root).__name__)

    def on_gathered(self, scope: Scope, state: Iterable[State]) -> None:
        """FSDP types them on its own axes, so the profile need not have them."""
        self._type_state(scope, [each for each in state if self._entry(*each[:2])], "FSDP")

    def naming_for(self, model: nn.Module) -> Naming:
        plain, spelled = NAMING.keys(model), SPELLED_NAMING.keys(model)
        is_old = any(map(self._knows, spelled - plain))
        return SPELLED_NAMING if is_old and not any(map(self._knows, plain - spelled)) else NAMING

    def _knows(self, key: tuple[str, str]) -> bool:
        owner, part = key
        starts = (f"{anywhere(part)}.", f"{anywhere(part)}(") if part else ""
        sections = (tree.get(name, {}) for _, tree in self._profile.trees() for name in OF_STAGES)
        patterns = (pattern for each in sections for pattern in of_code(each, owner) or ())
        return any(anywhere(pattern).startswith(starts) for pattern in patterns)

    def on_optimizer(self, scope: Scope) -> None:
        """Typing variables now has the first forward checked. Modules are not yet known."""
        found = [
            each
            for each in self._variables()
            for _, tree in self._profile.trees()
            if each[1].pattern in (of_code(tree.get("variables", {}), each[1].owner) or ())
        ]
        if found:
            self._follow_mesh(scope)
            of_stage = [each for each in found if self._entry(*each[:2])]
            self._type_state(scope, of_stage, found[0][1].owner)

    def _variables(self) -> list[State]:
        has_any = any("variables" in tree for _, tree in self._profile.trees())
        found = parameters_in_variables() if has_any else ()
        return [("variables", Place(f, 0, name, pattern), x) for f, name, pattern, x in found]

    def _type_state(self, scope: Scope, state: Iterable[State], owner: str) -> None:
        absent, rival = [], []
        for section, place, tensor in state if self._axes else ():
            if tensor in self._typed or is_dtensor(tensor):
                continue
            self._typed[tensor] = True
            entry, stated = self._entry(section, place), stated_axes(tensor)
            free = {a: w for a, w in self._on_mesh(entry).items() if a.isorthogonal(*stated)}
            kinds = {a: k for a, w in free.items() if (k := kind_of(w, tensor.requires_grad))}
            give(scope, tensor, kinds, self._shards.dims(scope, free))
            if any(map(are_rivals, free.values())):
                rival.append(place.pattern)
            elif len(kinds) < len(free) and entry is None and isinstance(tensor, nn.Parameter):
                absent.append(place.pattern)
            elif len(kinds) < len(free):
                session_of(scope).unverified(f"the type of `{place.pattern}` is not yet known")
        if absent:
            self._warn(Code.NOT_IN_PROFILE, f"the profile lacks {_listed(absent)} of `{owner}`")
        if rival:
            self._conflict(f"{_listed(rival)} of `{owner}`")

    def _conflict(self, subject: str) -> None:
        self._warn(
            Code.PROFILE_CONFLICT,
            f"the profile has conflicting types for {subject}",
            "see them with `spmd-types profile show`; keep one in the file, or annotate the code",
        )

    def _entry(self, section: str, place: Place) -> Tree | None:
        stage = self._stage
        if self._pipeline is not None and place.stage is not None:
            stage = Stage(self._pipeline, place.stage.number, place.stage.total)
        return look_up(self._profile, stage, section, place.owner, place.pattern)

    def on_input(self, scope: Scope, place: Place, tensor: Tensor) -> Tensor:
        self._follow_mesh(scope)
        typ, stated = type_on_mesh(scope, tensor), stated_axes(tensor)
        takes_gradient = requires_grad(tensor)
        blanks, varying = {}, {}
        entry = self._on_mesh(self._entry("inputs", place))
        dims = self._shards.dims(scope, entry)
        for axis, words in entry.items():
            kind = V if local(words) == {EQUAL, "V"} else kind_of(words, takes_gradient)
            found = typ.certain().known(axis)
            if kind is None or not axis.isorthogonal(*stated):
                continue
            if found is None or typ.content is not Content.DATA:
                blanks[axis] = kind
            elif kind is V and (found is R or (found is I and not takes_gradient)):
                varying[axis] = V  # Such as `batch[rank]`: types do not see Python numbers.
            elif axis in typ.literal or (found is V and axis in dims and not typ.sharded):
                blanks[axis] = kind
        if not takes_gradient:
            give(scope, tensor, blanks | varying, dims)
        elif blanks and not isinstance(tensor, nn.Parameter):
            give(scope, tensor, blanks, dims)
        if takes_gradient and varying:
            widened = with_kinds(scope, tensor, varying, dims)
            return fresh_alias(tensor, widened, Origin(PROFILED, kind=OriginKind.PROFILED))
        return tensor

    def before_backward(self, roots: Sequence[Any]) -> None:
        scope, section = current_scope(), self._profile.section("losses")
        if not in_backward():
            self._follow_mesh(scope)
            self._type_state(scope, self._variables(), calling_function())
        for loss in losses_among(roots):
            # The call of `backward` may have moved to another function.
            entry = of_code(section, calling_function()) or joined(section.values())
            typ, stated = type_on_mesh(scope, loss), stated_axes(loss)
            free = {a: w for a, w in self._on_mesh(entry).items() if a.isorthogonal(*stated)}
            if any(map(are_rivals, free.values())):
                self._conflict("the loss")
            kinds = {a: I if only(w) == "I" else V for a, w in free.items() if only(w)}
            give(scope, loss, {a: k for a, k in kinds.items() if not typ.certain().known(a)})
            self.excuse_loss(scope, loss, [a for a, w in free.items() if w & {"P", "R", "V"}])

    def rule_for_undeclared(self, otherwise: Rule) -> Rule:
        return functools.partial(self._apply, otherwise)

    def _apply(self, otherwise: Rule, call: FunctionCall) -> Any:
        self._follow_mesh(call.scope)
        arguments = named_arguments(call.cls, call.args, call.kwargs)
        with unchecked(call.scope):
            entry = (
                self._signature(call.cls, call_of(arguments)) if any(self._axes.values()) else None
            )
        if entry is None:
            return otherwise(call)
        slots = {a: entry[name] for a, name in self._axes.items() if name and name in entry}
        for name, value in arguments:
            if f"({name})" in entry and (group := axis_or_none(value)):
                slots |= {axis: entry[f"({name})"] for axis in self._axes if axis <= group}
        unknown = [axis for axis, name in self._axes.items() if not name and axis not in slots]
        applied = AppliedCall(call, arguments, slots, unknown, self._shards)
        if applied.has_conflict:
            self._conflict(f"`{call.cls.__name__}`")
        self._calls.append(applied)
        try:
            return applied.run()
        finally:
            self._calls.remove(applied)

    def _signature(self, cls: Any, call: str) -> Tree | None:
        versions = of_code(self._profile.section("functions"), qualified(cls)) or {}
        calls = versions.get(content_hash(cls))
        if calls is None and versions:
            calls = joined(versions.values())
            self._warn(
                Code.STALE_FUNCTION,
                f"`{cls.__name__}` has changed since it was recorded",
                notes=["it is held to the signature that it had then"],
                location=(site := definition_of(cls.forward)) and site.location(),
            )
        found: Tree | None = (calls or {}).get(call)
        if found is None:
            self._warn(Code.NOT_IN_PROFILE, f"the profile lacks `{cls.__name__}.apply({call})`")
        return found

    def before_collective(self, collective: Collective) -> None:
        if self._calls and (axis := axis_or_none(collective.group)):
            self._calls[-1].sent.append((collective.kind, axis))


def _as_profile(profile: object) -> Profile:
    if isinstance(profile, Profile):
        return profile
    if isinstance(profile, (str, os.PathLike)):
        return load(profile)
    if not isinstance(profile, Mapping):
        raise TypeError(f"`profile` must be a path or the JSON of a profile, got {profile!r:.80}")
    try:
        return from_json(profile)
    except ValueError as error:
        raise ProfileError(f"cannot read the profile: {error}") from None


def _listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _MOST_NAMES
    shown = ", ".join(f"`{name}`" for name in names[:_MOST_NAMES])
    return shown + (f" and {more} more" if more > 0 else "")
