"""`testing.verify`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import TypeVarTuple, Unpack

from .._checker.context import Checking
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.errors import SpmdTypeError, SpmdTypeWarning
from .._core.diagnostics.verdict import Verdict
from .._launch.pool import DEFAULT_TIMEOUT, run, world_size_of
from . import examination
from .judging.reference import Examined, initial_weights
from .recording.observer import Taper, Taping
from .tape import was_widened

_Args = TypeVarTuple("_Args")


class GradientError(SpmdTypeError, AssertionError):
    """A test may expect either."""


@dataclass(frozen=True)
class Verification:
    diagnostics: tuple[Diagnostic, ...]
    parameters: Verdict
    multiple: str | None
    """What the optimizers receive, such as "the gradient of the mean of the ranks' losses"."""

    @property
    def errors(self) -> list[Diagnostic]:
        return [each for each in self.diagnostics if each.severity == "error"]

    def __str__(self) -> str:
        return "\n\n".join(map(str, (*self.diagnostics, self.parameters)))


def verify(
    step: Callable[[DeviceMesh, Unpack[_Args]], object],
    /,
    *args: Unpack[_Args],
    mesh: Mapping[str, int],
    reference: bool = False,
    widen: bool = True,
    on_error: Literal["raise", "collect"] = "raise",
    backend: str = "gloo",
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Verification:
    """Run `step(device_mesh, *args)` on real ranks, and judge the updates that it makes.

    An error is raised, and a warning is shown, unless `on_error` is "collect". With `reference`,
    the step also runs on a mesh whose axes all have size 1.
    """
    __tracebackhide__ = True
    if not callable(step):
        raise TypeError(f"`step` must be callable, got {type(step).__name__}")
    if on_error not in ("raise", "collect"):
        raise ValueError(f"on_error must be 'raise' or 'collect', got {on_error!r}")

    def taped(sizes: Mapping[str, int], taping: Taping) -> tuple[Examined, list[Diagnostic]]:
        taping.folder.mkdir()
        try:
            found = run(
                taped_step, step, args, taping, mesh=sizes, backend=backend, timeout=timeout
            )
        except Exception:
            if not was_widened(taping.folder, world_size_of(sizes)):
                raise
            folder = taping.folder / "as written"
            return taped(sizes, dataclasses.replace(taping, folder=folder, widens=False))
        examined = examination.examine(taping.folder, len(found))
        return examined, list({(x.code, x.location): x for own in found for x in own}.values())

    with examination.tape_folder() as folder:
        limit = int(examination.DEFAULT_TAPE_GIB * (1 << 30))
        taping = Taping(Path(folder, "job"), limit, None, widen, keeps_modules=reference)
        examined, of_types = taped(mesh, taping)
        conclusion = examined.conclusion
        if reference and conclusion.updates and not examination.has_errors(conclusion):
            weights = initial_weights(examined.job)
            taping = dataclasses.replace(
                taping, folder=Path(folder, "one"), initial_weights=weights
            )
            conclusion = examination.with_reference(
                examined, taped(dict.fromkeys(mesh, 1), taping)[0]
            )
    diagnostics = (
        *conclusion.diagnostics,
        *(each for each in of_types if examination.is_news(each, examined, conclusion)),
        *examination.nothing_checked(conclusion),
        *filter(None, [conclusion.verdict.warning()]),
    )
    result = Verification(diagnostics, conclusion.verdict, conclusion.multiple)
    if on_error == "raise" and result.errors:
        error = GradientError(str(result))
        error.diagnostic = result.errors[0]
        raise error
    for each in diagnostics if on_error == "raise" else ():
        if each.severity == "warning":
            warnings.warn(SpmdTypeWarning(each), stacklevel=2)
    return result


def taped_step(
    mesh: DeviceMesh, step: Callable[..., Any], args: Any, taping: Taping
) -> list[Diagnostic]:
    checking = Checking(
        "permissive", on_error="collect", observers=lambda: [Taper(taping)], ambient=True
    )
    with checking as findings:
        step(mesh, *args)
    assert findings is not None
    return findings.diagnostics
