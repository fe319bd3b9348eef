"""The ends of updates and of backward passes: the only moments at which checking comes or goes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from ..._runtime.scope import current_scope
from ..._runtime.tracebacks import api_boundary
from ..._torch.frames import module_of, stack
from ..._torch.patching import Original, Patches, Undo
from ..._torch.private import in_backward
from ..routes import never_check

if TYPE_CHECKING:
    from .schedule import Schedule

around_updates: Final = Patches()
"""Applied last, so that its wrappers are outside the checker's. So is the next."""
around_backward: Final = Patches()

_ENGINE: Final = ("spmd_types._checker.", "spmd_types._integrations.")
_HOLDING_NOTHING: Final = tuple(
    f"spmd_types._checker.{name}" for name in ("context", "modules", "schedule")
)


def _schedule() -> Schedule | None:
    scope = current_scope()
    schedule: Schedule | None = getattr(scope.session or scope.absent, "schedule", None)
    return schedule


def _running_steps() -> int:
    """One optimizer may wrap another, or call `super().step()`."""
    wrappers = (frame for frame in stack() if frame.f_code.co_name == "wrapper")
    return sum(module_of(frame) == optimizer_module.__name__ for frame in wrappers)


def is_between_calls() -> bool:
    """Whether no call that the checker is handling is under way."""
    modules = map(module_of, stack())
    is_handling = any(x.startswith(_ENGINE) and not x.startswith(_HOLDING_NOTHING) for x in modules)
    return not (is_handling or in_backward())


def _schedule_of_step() -> Schedule | None:
    schedule = _schedule()
    return schedule if schedule and not schedule.is_in_update and _running_steps() <= 1 else None


@_disable_dynamo
@api_boundary
def _before_step(optimizer: Optimizer, *_: object) -> None:
    if schedule := _schedule_of_step():
        # PyTorch is looping over these hooks as it calls them, so only the last may change them.
        hooks: Any = optimizer_module._global_optimizer_post_hooks
        hooks.move_to_end(next(key for key, hook in hooks.items() if hook is _after_step))
        schedule.before_update(optimizer)


@_disable_dynamo
@api_boundary
def _after_step(*_: object) -> None:
    if schedule := _schedule_of_step():
        schedule.after_update()


@around_updates.add
def _hook_optimizers() -> Undo:
    hooks = contextlib.ExitStack()
    hooks.enter_context(optimizer_module.register_optimizer_step_pre_hook(_before_step))
    hooks.enter_context(optimizer_module.register_optimizer_step_post_hook(_after_step))
    return hooks.close


def as_one_update(original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the step of a framework's optimizer, which does more than run PyTorch's."""
    schedule = _schedule()
    if schedule is None or schedule.is_in_update:
        return original(optimizer, *args, **kwargs)
    schedule.before_update(optimizer)
    schedule.is_in_update = True
    try:
        result = original(optimizer, *args, **kwargs)
    finally:
        schedule.is_in_update = False
    schedule.after_update()
    return result


@functools.cache
def _counted(original: Original) -> Callable[..., Any]:
    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        schedule = None if torch.compiler.is_compiling() else _schedule()
        if schedule is None or schedule.is_in_pass or in_backward():
            return original(*args, **kwargs)
        schedule.before_pass()
        schedule.is_in_pass = True
        try:
            result = original(*args, **kwargs)
        finally:
            schedule.is_in_pass = False
        if not (schedule.is_in_update or _running_steps()):
            schedule.after_pass()
        return result

    never_check(backward)
    return backward


around_backward.replace(torch.Tensor, "backward", _counted)
around_backward.replace(torch.autograd, "backward", _counted)
