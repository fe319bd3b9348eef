"""All ambient state, in one immutable object that also reaches autograd's threads."""

from __future__ import annotations

import abc
import ctypes
import enum
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FrameType, TracebackType
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import torch
from typing_extensions import Unpack

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import Conflict, SpmdTypeError, SpmdTypeWarning
from .._core.diagnostics.findings import Findings, UnverifiedKind
from .._core.diagnostics.locations import Backward, Site
from .._core.mesh import Mesh
from .._core.mesh_axis import Host, MeshAxis
from .._core.rules.moves import Move
from .._core.tensor_type import TensorType
from .._torch.private import get_stashed, is_stashed, stash, unstash

OnError: TypeAlias = Literal["raise", "warn", "collect"]
Memo: TypeAlias = dict[Hashable, Any]
"""What earlier calls came to. Each kind of key has its own kind of value."""

_STASH_KEY = "spmd_types.scope"


class Phase(enum.Enum):
    """The kind of code that is running."""

    __hash__ = object.__hash__  # Enum's own is written in Python.

    PROGRAM = enum.auto()
    FORWARD = enum.auto()
    """A Function's `forward`: followed so that saved tensors have types, but never refused."""
    REPLAYED = enum.auto()
    """A forward that runs without autograd now, and will be run again with it."""
    BACKWARD = enum.auto()
    """A Function's `backward`, or a hook."""
    DECLARATION = enum.auto()
    """A Function's typing hook, in which torch ops are not typed."""


class Session(abc.ABC):
    """One run of the checker. Nested `typecheck` blocks share it unless they set `on_error`."""

    def __init__(self, on_error: OnError, findings: Findings, check_backward: bool) -> None:
        self.on_error, self.findings, self.check_backward = on_error, findings, check_backward
        self.wrapped_axes: set[MeshAxis] = set()
        """Those over which DDP or FSDP reduces gradients."""
        self.raised: Diagnostic | None = None
        """That of the last error that was raised, which a library may have swallowed."""
        self.in_backward: tuple[int, FrameType] | None = None
        """The thread that has started the outermost running pass, and its frame."""

    @property
    def has_returned(self) -> bool:
        """Whether steps have gone unchecked, and so have made tensors that have no types."""
        return False

    @abc.abstractmethod
    def memo_for(self, scope: Scope) -> Memo:
        """The table in which the checker remembers ops typed under the rules of `scope`."""

    @abc.abstractmethod
    def move(
        self, scope: Scope, x: torch.Tensor, move: Move, run: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        """Check a collective or conversion of `x`, call `run` unchecked, and type its result.

        `run` returns `x` itself if it works in place (`all_reduce`) or has nothing to do.
        """

    @abc.abstractmethod
    def declared(self, scope: Scope, tensor: torch.Tensor, before: TensorType | None) -> None:
        """Hear that the program has stated the type of `tensor`."""

    def found(self, diagnostic: Diagnostic) -> bool:
        """Record a finding, and return whether it is the first of its kind from its line."""
        return self.findings._add(diagnostic)

    def warn(self, diagnostic: Diagnostic) -> None:
        if self.found(diagnostic) and self.on_error != "collect":
            where = diagnostic.location
            file, line = (where.file, where.line) if where else ("<unknown>", 0)
            warnings.warn_explicit(SpmdTypeWarning(diagnostic), SpmdTypeWarning, file, line)

    def note_pause(self, scope: Scope) -> None:
        if scope.phase is not Phase.FORWARD:
            self.unverified("checking is paused by no_typecheck")

    @abc.abstractmethod
    def note_resumption(self) -> None:
        """The pause that `note_pause` told of has ended."""

    def unverified(
        self, reason: str, site: Site | None = None, kind: UnverifiedKind = UnverifiedKind.OTHER
    ) -> None:
        """Note that types could not be followed at `site`, by default the user's current call."""
        self.findings._add_unverified(reason, site or Site.here(), kind=kind)


class RunningFunction(Protocol):
    """The checker's record of an autograd Function that is being applied."""

    cls: type[torch.autograd.Function]
    scope: Scope
    """The one in which it was applied."""
    ctx: object
    saved: Sequence[object]

    def has_input(self, tensor: object) -> bool: ...

    def tolerate(self, objection: Conflict | SpmdTypeError, op: str = "") -> None:
        """Hear of a rule that its `forward` has broken, which is no error."""


class RunningPass(Protocol):
    """The checker's record of a backward pass."""

    def consumers_of(self, node: torch.autograd.graph.Node) -> list[torch.autograd.graph.Node]:
        """The nodes that send a gradient to `node`."""


class _ScopeChanges(TypedDict, total=False):
    mesh: Mesh | None
    session: Session | None
    paused: bool
    strict: bool
    local: bool
    phase: Phase
    call: RunningFunction | None
    backward: RunningPass | None


class Scope:
    """The mesh and the state of checking. `replace` makes a variant; `enter` puts it in force."""

    __slots__ = (
        "_paused",
        "absent",
        "backward",
        "call",
        "local",
        "memo",
        "mesh",
        "paused",
        "phase",
        "session",
        "strict",
    )

    def __init__(
        self,
        mesh: Mesh | None = None,
        session: Session | None = None,
        paused: bool = False,
        strict: bool = True,
        local: bool = True,
        phase: Phase = Phase.PROGRAM,
        call: RunningFunction | None = None,
        backward: RunningPass | None = None,
        absent: Session | None = None,
    ) -> None:
        self.mesh, self.session, self.paused = mesh, session, paused
        self.strict, self.local, self.phase = strict, local, phase
        self.call = call
        """The autograd Function whose `forward` is running."""
        self.backward = backward
        """The checked backward pass that is running."""
        self.absent = absent
        """The session, between the steps that it checks. `session` is then None."""
        self._paused: Scope | None = None
        typing_ops = session is not None and not paused and phase is not Phase.DECLARATION
        self.memo = session.memo_for(self) if session and typing_ops else None
        """The results of earlier ops under the same rules; None while ops are not typed."""

    def replace(self, **changes: Unpack[_ScopeChanges]) -> Scope:
        return Scope(
            changes.get("mesh", self.mesh),
            changes.get("session", self.session),
            changes.get("paused", self.paused),
            changes.get("strict", self.strict),
            changes.get("local", self.local),
            changes.get("phase", self.phase),
            changes.get("call", self.call),
            changes.get("backward", self.backward),
            None if "session" in changes else self.absent,
        )

    def leave(self) -> None:
        """In place, as the blocks that have entered it are still open. So is `come_back`."""
        self.absent, self.session = self.session or self.absent, None
        self.memo = self._paused = None

    def come_back(self) -> None:
        self.session, self.absent, self.strict = self.absent or self.session, None, False
        self.refresh()

    def refresh(self) -> None:
        self.memo, self._paused = (self.replace().memo if self.session else None), None

    def as_present(self) -> Scope:
        return self if self.absent is None else self.replace(session=self.absent)

    def adopt_mesh(self, mesh: Mesh) -> None:
        """Change the mesh in place, so that it outlasts the block in which it was found."""
        self.mesh, self.memo, self._paused = mesh, self.replace(mesh=mesh).memo, None

    def when_paused(self) -> Scope:
        if self._paused is None and not self.paused:
            self._paused = self.replace(paused=True)
        return self._paused or self

    @property
    def function(self) -> RunningFunction:
        """`call`, which there always is in `Phase.FORWARD`."""
        assert self.call is not None
        return self.call

    @property
    def follows(self) -> bool:
        """Whether this is code that users do not annotate, so that untyped means unknown."""
        return self.phase is Phase.FORWARD or self.phase is Phase.BACKWARD

    @property
    def mesh_axes(self) -> tuple[MeshAxis, ...]:
        return () if self.mesh is None else self.mesh.axes

    def is_global(self, axis: MeshAxis) -> bool:
        """Whether specs are binding on `axis`, as they are on every axis outside `typecheck()`."""
        if self.session is None:
            return True
        return not self.local and (self.mesh is None or axis not in self.mesh.local_axes)


class _ScopeOfThread(threading.local):
    def __init__(self) -> None:
        # Not a class attribute, which Dynamo 2.11 would read in place of this thread's own.
        self.scope: Scope | None = None
        self.entered: list[Scope] = []
        """Those of the blocks that are open, outermost first."""


thread = _ScopeOfThread()
_OUTSIDE = Scope()


def current_scope() -> Scope:
    scope = thread.scope
    if scope is not None:
        return scope
    # Autograd's threads inherit PyTorch's thread-local state, but not Python's.
    if not torch.compiler.is_compiling() and is_stashed(_STASH_KEY):
        inherited: Scope = get_stashed(_STASH_KEY)
        return inherited
    return _OUTSIDE


class enter:
    """Put `scope` in force for a block."""

    __slots__ = ("_depth", "_inherited", "_outer", "_scope")

    def __init__(self, scope: Scope) -> None:
        self._scope, self._depth = scope, sys.maxsize

    def __enter__(self) -> None:
        self._outer = outer = thread.scope
        self._inherited = outer or current_scope()
        thread.scope = self._scope
        if not torch.compiler.is_compiling():
            self._depth = len(thread.entered)
            thread.entered.append(self._scope)
            _share(self._scope)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        thread.scope = self._outer
        if not torch.compiler.is_compiling():
            del thread.entered[self._depth :]
            _share(self._inherited)


def is_ours_while_away(scope: Scope) -> bool:
    """For a scope that checking has left, whether it would come back on this thread.

    A block may then change it in place, which costs far less than `enter`, and `refresh` it after.
    """
    return not torch.compiler.is_dynamo_compiling() and scope is thread.scope


def _share(scope: Scope) -> None:
    # A thread that exits with an object still stashed can deadlock. Torch 2.11 cannot remove one.
    if scope is _OUTSIDE and unstash is not None:
        unstash(_STASH_KEY)
    else:
        if _stash_steals_reference():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(scope))
        stash(_STASH_KEY, scope)


@functools.cache
def _stash_steals_reference() -> bool:
    """Torch 2.11 releases a reference that it never took, and so would free a scope in use."""
    probe = object()
    before = sys.getrefcount(probe)
    stash(_STASH_KEY, probe)
    steals = sys.getrefcount(probe) == before
    if steals:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    return steals


def fail(scope: Scope, error: SpmdTypeError) -> None:
    """Raise `error`, unless `scope` goes on after errors. The caller must then recover."""
    session = scope.session
    if scope.absent is not None:  # Between checked steps, the types at hand may be out of date.
        return
    # Whoever runs a typing hook recovers from its errors.
    if session is None or scope.phase is Phase.DECLARATION:
        raise error
    if scope.phase is Phase.FORWARD and not scope.paused:
        scope.function.tolerate(error)
    elif session.on_error == "raise":
        session.found(error.diagnostic)
        session.raised = error.diagnostic
        raise error
    else:
        session.warn(error.diagnostic)


def unverified(reason: str, kind: UnverifiedKind = UnverifiedKind.OTHER) -> None:
    """Note a gap at the user's current call, if this thread is checking."""
    session = current_scope().session
    if session is not None:
        session.unverified(reason, kind=kind)


def _mesh_names() -> Mapping[str, MeshAxis]:
    mesh = current_scope().mesh
    return {} if mesh is None else mesh.names


def _waiting_frame() -> FrameType | None:
    session = current_scope().session
    starter = None if session is None else session.in_backward
    return None if starter is None or starter[0] == threading.get_ident() else starter[1]


Host.mesh_names = _mesh_names
Backward.waiting_frame = _waiting_frame
