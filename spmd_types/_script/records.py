"""What a rank is asked to run, and what it sends back. Unpickling them does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.findings import Summary
from .cards import DEFAULT_CARD


@dataclass(frozen=True)
class ScriptSpec:
    """What `python TARGET ARGS...` or `python -m TARGET ARGS...` would run, and how to check it."""

    target: str
    args: tuple[str, ...] = ()
    is_module: bool = False
    world_size: int = 1
    local: bool = True
    strict: bool = False
    steps: int | None = None
    """After how many optimizer steps to stop it. Without a limit, its steps are not followed."""
    check_steps: int | None = None
    check_every: int | None = None
    """These two are `typecheck`'s `steps` and `every`."""
    last_step: int | None = None
    """Unlike `steps`, it lets all that follows this step's update run, on real ranks."""
    keeps_stdout: bool = False
    """If not, the script's output goes to standard error."""
    observers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """Each makes an `Observer` on the rank. What its `result()` gives comes back by that name."""
    device: Literal["cpu", "cuda"] | None = None
    """With "cpu", a real rank stands in for CUDA and NCCL. Otherwise nothing is changed."""
    gpu: str = DEFAULT_CARD
    """The card that is pretended, if one is."""
    holds_back_writes: bool = False
    own_folders: tuple[str, ...] = ()
    """Where the observers write, which is never held back."""
    timeout: float | None = None
    """The seconds that the ranks have in all. With any, even inf, a long silence is announced."""
    shown_ranks: tuple[int, ...] | None = None
    """If given, the output of the other ranks is dropped."""


@dataclass(frozen=True)
class RankResult:
    """How the script fared on one rank."""

    diagnostics: tuple[Diagnostic, ...] = ()
    summary: Summary = field(default_factory=lambda: Summary(0, 0, ()))
    failure: str | None = None
    """The traceback or exit status of a script that failed, other than by a type error."""
    finished: bool = False
    """Whether it came to the script's end, or to the last step asked for."""
    has_died: bool = False
    """Whether its process ended without an answer."""
    observed: Mapping[str, Any] = field(default_factory=dict)
    """The result of each of `ScriptSpec.observers`. Some lack if the rank died or was stuck."""
    was_interrupted: bool = False
    """By Ctrl-C, or a request to terminate."""
    timed_out: bool = False
    held_back: tuple[str, ...] = ()
    """The paths that the script would have changed."""
    has_types: bool = False
    """Whether it has, or must have, more types than PyTorch's wrappers and collectives give."""
    stopped: bool = False
    """Whether a limit on the steps ended the script."""

    # These are filled in only under `ScriptSpec.steps`.
    steps: int = 0
    saw_types: bool = False
    saw_wrapper: bool = False


@dataclass(frozen=True)
class Interim:
    """What stands for a rank's result, should it send no other."""

    result: RankResult


Results: TypeAlias = Mapping[int, RankResult]
"""By rank. One that had to be stopped after another's failure has none."""

ShowProgress: TypeAlias = Callable[[int, str], None]
"""Takes a rank and what it is doing."""
