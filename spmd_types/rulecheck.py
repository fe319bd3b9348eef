"""Test an autograd Function's declaration against its kernel, in one process."""

from ._compare.rulecheck.check import rulecheck
from ._compare.rulecheck.report import (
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
