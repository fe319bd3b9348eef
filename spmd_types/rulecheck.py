"""Test an autograd Function's declaration against its kernel, in one process."""

from ._rulecheck.check import rulecheck
from ._rulecheck.report import (
    RuleCheckError,
    RuleCheckPlacement,
    RuleCheckRejection,
    RuleCheckReport,
)

__all__ = [
    "RuleCheckError",
    "RuleCheckPlacement",
    "RuleCheckRejection",
    "RuleCheckReport",
    "rulecheck",
]
