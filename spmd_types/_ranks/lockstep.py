"""What an audit leaves behind in a process, on which the ranks of a job must go on agreeing."""

from __future__ import annotations


class Lockstep:
    blocks = 0
    """How many audited blocks this process has entered. Their numbers tell them apart."""
    is_broken = False
    """Whether one failed with a collective unmatched, which spoils its process group."""
