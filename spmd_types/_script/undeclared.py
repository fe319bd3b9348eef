"""Sparing a script that declares nothing the errors that only a declaration could answer."""

from __future__ import annotations

import dataclasses
from typing import Any, Final

from .._checker.events import Observer
from .._checker.session import session_of
from .._checker.verdict import doubts
from .._core.diagnostics.codes import Code
from .._core.diagnostics.verdict import Doubt, ParameterVerdict, Standing
from .._runtime.scope import current_scope
from .._torch.frames import called_from
from .records import RankResult

_REASONS: Final = {
    Code.OVERLAPPING_AXES.id: "an op whose operands come from groups that overlap",
    Code.MESH_MISMATCH.id: "an op whose operands come from a group outside the mesh",
    Code.BAD_LOSS.id: "a loss with no declared meaning",
    Code.BAD_SEED.id: "a call of backward with a gradient of its own",
}
# These state a model's types as fully as its author would. DDP and FSDP know only their own axes.
_ANNOTATORS: Final = ("spmd_types._profiles", "spmd_types._integrations.megatron")


def is_declared_by_program() -> bool:
    """During a declaration, whether it comes from neither PyTorch nor an integration."""
    return not (called_from("spmd_types._integrations") or called_from("torch"))


class Declarations(Observer):
    def __init__(self, *, wants_types: bool) -> None:
        self._has_types = wants_types

    def wants(self, event: str) -> bool:
        return not self._has_types and super().wants(event)

    def on_declare(self, tensor: Any, before: Any) -> None:
        if any(map(called_from, _ANNOTATORS)) or is_declared_by_program():
            self._has_types = True
            session_of(current_scope()).ask_again()

    def before_move(self, move: Any, x: Any) -> None:
        self.on_declare(x, None)

    def applied_to(self, result: RankResult, *, was_refused: bool = False) -> RankResult:
        """The parameters behind such an error are unknown. One that ended the script stays."""
        if self._has_types or was_refused:
            return dataclasses.replace(result, has_types=self._has_types)
        spared = {
            each.code: doubts.not_followed(_REASONS[each.code])._replace(location=each.location)
            for each in reversed(result.diagnostics)
            if each.code in _REASONS
        }
        verdict = result.summary.parameters
        verdict = dataclasses.replace(
            verdict,
            parameters=tuple(_doubted(each, spared) for each in verdict.parameters),
            handed_on=verdict.handed_on and _doubted(verdict.handed_on, spared),
        )
        return dataclasses.replace(
            result,
            diagnostics=tuple(each for each in result.diagnostics if each.code not in spared),
            summary=dataclasses.replace(result.summary, parameters=verdict),
        )


def _doubted(each: ParameterVerdict, spared: dict[str, Doubt]) -> ParameterVerdict:
    doubt = spared.get(each.code or "")
    return ParameterVerdict(each.name, Standing.UNKNOWN, doubt) if doubt else each
