"""Comparing values and matching collectives across real ranks."""

from .observer import AuditObserver, observer_for
from .settings import Audit

__all__ = ["Audit", "AuditObserver", "observer_for"]
