"""What `rulecheck` returns and raises."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ..._core.axis_types import PerMeshAxisSpmdType

RuleCheckPlacement: TypeAlias = dict[str, dict[str, PerMeshAxisSpmdType]]
"""For each tensor argument, its type on each axis."""


class RuleCheckError(AssertionError):
    """A declaration and its kernel disagree, or the check cannot be made as it was asked for."""


class RuleCheckRejection(NamedTuple):
    """A placement that the declaration refuses, or that cannot be built."""

    placement: RuleCheckPlacement
    reason: str


@dataclass
class RuleCheckReport:
    """The placements for which the kernel agreed with its declaration, and those not run."""

    checked: list[RuleCheckPlacement] = field(default_factory=list)
    rejected: list[RuleCheckRejection] = field(default_factory=list)
