"""How the audit, the recorder and the report follow a checked run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.rules.moves import Move
from .._core.tensor_type import TensorType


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


class Observer:
    """Override what you need. Methods run with checking paused, and in the program's scope."""

    watches_ops = False
    """Whether to call `on_op`, which makes every op take the slow path."""

    def on_enter(self) -> None:
        """The block that installs this observer is starting."""

    def on_declare(self, tensor: Tensor, before: TensorType | None) -> None:
        """The program has asserted or overwritten a type."""

    def on_op(self, name: str, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        """An ordinary op has run, and its outputs have their types."""

    def before_move(self, move: Move, x: Tensor) -> None:
        """One of this package's collectives or conversions has been checked, and will run."""

    def after_move(self, move: Move, x: Tensor, result: Tensor) -> None: ...

    def before_collective(self, collective: Collective) -> None: ...

    def after_collective(self, collective: Collective, result: Any) -> None:
        """It has been issued. If it is asynchronous, it may not have finished."""

    def on_function(self, cls: type, args: Sequence[Any], result: Any) -> None:
        """An autograd Function has been applied, and its outputs have their types."""

    def rule_for_undeclared(self, otherwise: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """What types a `FunctionCall` that has no declaration. It runs with checking on."""
        return otherwise

    def before_backward(self, roots: Sequence[Any]) -> None: ...

    def after_backward(self, roots: Sequence[Any]) -> None: ...

    def before_step(self, optimizer: torch.optim.Optimizer) -> None: ...

    def after_step(self, optimizer: torch.optim.Optimizer) -> None: ...

    def on_finding(self, diagnostic: Diagnostic) -> None:
        """An error or a warning is about to be raised, shown or collected."""

    def on_exit(self, error: BaseException | None) -> None:
        """The block that installed this observer is ending."""
