"""Test an autograd Function's declaration against its kernel, in one process."""

from ._compare.rulecheck.check import (
    RuleCheckError,
    RuleCheckPlacement,
    RuleCheckRejection,
    RuleCheckReport,
    rulecheck,
)

__all__ = [
    "RuleCheckError",
    "RuleCheckPlacement",
    "RuleCheckRejection",
    "RuleCheckReport",
    "rulecheck",
]
