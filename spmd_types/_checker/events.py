"""`Observer`: all that a tool or an integration can hear of a checked run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.verdict import Doubt, ParameterVerdict
from .._core.mesh import Mesh
from .._core.rules.moves import Move
from .._core.tensor_type import TensorType
from .._ops import BoundCall
from .._runtime.scope import Scope


class Collective(NamedTuple):
    """One call of `torch.distributed`, raw or functional: the program's own, or this package's."""

    kind: str
    """Such as `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `send` or `recv`."""
    group: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    """Empty, before a functional collective has run."""
    arguments: dict[str, Any]
    checked: bool
    """False if checking is paused, as it is inside this package's own collectives."""


class Update(NamedTuple):
    """A step of an optimizer for one of its parameters, or one write of an update by hand."""

    tensor: Tensor
    """The parameter, or the alias through which it is written."""
    key: int
    """The same for every update of one parameter."""
    verdict: ParameterVerdict


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module, with its hooks. It is heard of while checking is paused too."""

    scope: Scope
    """The caller's."""
    module: nn.Module
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any = None


class Observer:
    """Override what you need. Methods run with checking paused, and in the program's scope."""

    show: Callable[[str], None] = staticmethod(lambda doing: None)
    """Tells the user what this rank is doing, if a command runs it."""

    follows_later_steps = False
    """If not, its block ends for it when checking first leaves, under `steps=` or `every=`."""

    def wants(self, event: str) -> bool:
        """Whether to call the method of this name. After a change, call `session.ask_again()`."""
        return getattr(type(self), event) is not getattr(Observer, event)

    def on_enter(self) -> None:
        """The block that installs this observer is starting."""

    def default_mesh(self) -> Mesh | None:
        """The mesh for a block that starts without one."""
        return None

    def on_declare(self, tensor: Tensor, before: TensorType | None) -> None:
        """The program has asserted or overwritten a type."""

    def on_op(self, name: str, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        """An ordinary op has run, and its outputs have their types. It slows every op."""

    def on_op_call(self, call: BoundCall) -> None:
        """`on_op`, with the op's row and all its arguments."""

    def prepare_module(self, call: ModuleCall) -> None:
        """The moment to type a module's state and inputs. The arguments may be replaced."""

    def before_module(self, call: ModuleCall) -> None:
        """Every observer has prepared the call, which is about to start."""

    def after_module(self, call: ModuleCall) -> None:
        """The call has returned or raised. An observer may have raised before it could start."""

    def before_move(self, move: Move, x: Tensor) -> None:
        """One of this package's collectives or conversions has been checked, and will run."""

    def after_move(self, move: Move, x: Tensor, result: Tensor) -> None: ...

    def before_collective(self, collective: Collective) -> None: ...

    def after_collective(self, collective: Collective, result: Any) -> None:
        """It has been issued. If it is asynchronous, it may not have finished."""

    def around_function(self, cls: type, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Apply an autograd Function by calling `run`, even while checking is paused."""
        return run()

    def around_forward(self, node: Any, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        """In place of `around_function`, for an `apply` that was bound before checking began.

        From torch 2.14 such a call is seen only inside, where its outputs do not have `node` yet.
        """
        return run()

    def on_function(self, cls: type, args: Sequence[Any], result: Any) -> None:
        """An autograd Function has been applied, and its outputs have their types."""

    def rule_for_undeclared(self, otherwise: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """What types a `FunctionCall` that has no declaration. It runs with checking on."""
        return otherwise

    def around_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Make a backward pass by calling `run`, perhaps in another scope. Checking stays on."""
        return run()

    def before_backward(self, roots: Sequence[Any]) -> None: ...

    def after_backward(self, roots: Sequence[Any]) -> None: ...

    def before_step(self, optimizer: torch.optim.Optimizer) -> None: ...

    def after_step(self, optimizer: torch.optim.Optimizer) -> None: ...

    def on_update(self, update: Update) -> None:
        """A trained parameter has been judged. Its values may not have changed yet."""

    def before_capture(self) -> None:
        """Until the CUDA graph has been captured, no value may be read from a device."""

    def after_replay(self) -> None:
        """A CUDA graph has run kernels and collectives, of which nothing was heard."""

    def on_lost_sight(self, doubt: Doubt) -> None:
        """Some of the training cannot be followed, so no parameter can be verified."""

    def on_finding(self, diagnostic: Diagnostic) -> None:
        """An error or a warning is about to be raised, shown or collected."""

    def on_leave(self) -> None:
        """The steps that follow are not checked. What comes after an update may not have run."""

    def after_leaving(self) -> None:
        """By now it has, and the parameters have not been updated again."""

    def on_return(self) -> None:
        """A later step is about to be checked."""

    def on_exit(self, error: BaseException | None) -> None:
        """The block that installed this observer is ending."""


class Listeners(dict[str, tuple[Observer, ...]]):
    """For each event, those of `observers` that want it."""

    def __init__(self, observers: Iterable[Observer] = ()) -> None:
        self.observers = tuple(observers)

    def __missing__(self, event: str) -> tuple[Observer, ...]:
        return self.setdefault(event, tuple(each for each in self.observers if each.wants(event)))

    def add(self, observer: Observer) -> None:
        self.observers += (observer,)
        self.clear()


of_integrations: Final = Listeners()
"""Every session has these before its own, even one that began before they were loaded."""
