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
    keeps_stdout: bool = False
    """If not, the script's output goes to standard error."""
    observers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """Each makes an `Observer` on the rank. What its `result()` gives comes back by that name."""
    device: Literal["cpu", "cuda"] | None = None
    """With "cpu", a real rank stands in for CUDA and NCCL. Otherwise nothing is changed."""
    gpu: str = DEFAULT_CARD
    """The card that is pretended, if one is."""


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
    """The result of each of `ScriptSpec.observers`. Empty if the rank died or was stuck."""

    # These are filled in only under a limit on the steps.
    steps: int = 0
    stopped: bool = False
    """Whether the limit ended the script."""
    saw_types: bool = False
    saw_wrapper: bool = False


Results: TypeAlias = Mapping[int, RankResult]
"""By rank. One that had to be stopped after another's failure has none."""

ShowProgress: TypeAlias = Callable[[int, str], None]
"""Takes a rank and what it is doing."""
