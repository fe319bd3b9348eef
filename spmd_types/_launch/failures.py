"""How a call on real ranks fails."""

from __future__ import annotations

import itertools
import re
import signal
from collections.abc import Iterable, Mapping

_LOST_PEER = re.compile(
    r"gloo/transport|Connection (closed|reset) by|Broken pipe|NCCL (error|communicator)"
)


class RankError(RuntimeError):
    """A call failed on `rank`. It is the `__cause__` of an exception that the rank raised."""

    rank: int
    worker_traceback: str
    caller_traceback: str

    def __init__(self, message: str, rank: int = 0, worker_traceback: str = "") -> None:
        super().__init__(message)
        self.rank, self.worker_traceback, self.caller_traceback = rank, worker_traceback, ""


class RankDied(RankError):
    """A rank's process ended. `exitcode` is minus the signal's number if it was killed."""

    exitcode: int | None


class RankTimeout(RankError, TimeoutError):
    """A call took too long. `stacks` has the stack of each rank that was still running."""

    stacks: dict[int, str]


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0-3, 8"."""
    ordered = sorted(ranks)
    groups = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def lost_a_peer(text: str) -> bool:
    """Whether an error's text looks like the result of another rank's end."""
    return _LOST_PEER.search(text) is not None


def died(rank: int, exitcode: int | None, stack: str) -> RankDied:
    if exitcode is None:
        how = "contact with it was lost"
    elif exitcode >= 0:
        how = f"it exited with status {exitcode}"
    else:
        names = {number.value: number.name for number in signal.Signals}
        how = f"it was killed by {names.get(-exitcode, f'signal {-exitcode}')}"
        if exitcode == -signal.SIGKILL:
            how += ", which is also how the system ends a process when memory runs out"
    where = f"\n\nIts last stack:\n{stack.rstrip()}" if stack else ""
    error = RankDied(f"rank {rank} died without raising an exception: {how}{where}", rank, stack)
    error.exitcode = exitcode
    return error


def timed_out(headline: str, stacks: Mapping[int, str], returned: Iterable[int]) -> RankTimeout:
    ranks_at: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        ranks_at.setdefault(stack.rstrip() or "  (no answer)", []).append(rank)
    parts = [f"{format_ranks(ranks)}:\n{stack}" for stack, ranks in ranks_at.items()]
    if returned := list(returned):
        parts.append(f"{format_ranks(returned)}: returned already")
    first = min(stacks)
    error = RankTimeout("\n\n".join([headline, *parts]), first, stacks[first])
    error.stacks = dict(stacks)
    return error
