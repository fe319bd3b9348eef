"""One audited block, on one rank."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._core.diagnostics.codes import CODES, Layer
from .._core.diagnostics.errors import SpmdTypeError, error_for
from .._launch.failures import format_ranks, lost_a_peer
from .._launch.polling import poll
from .._launch.watchdog import ECHO
from .._launch.worker import Lockstep
from .._runtime.scope import current_scope
from .._torch.meshes import ranks_of_groups
from .._torch.patching import Patches
from .._torch.streams import is_capturing
from . import hangs
from .comparison import AxisComparison
from .hangs import Failure
from .heartbeat import Heartbeat
from .intercept import Traffic
from .matching import Channel
from .sampling import ValueSampler
from .settings import Audit
from .store import AuditStore

# A job with no optimizer still hands in its fingerprints, after this many calls on a group.
_CALLS_PER_BATCH = 256
# Giving up on a slow rank is safe, since the last to finish makes the comparison.
_VERDICT_SECONDS = 30.0
_RETURN_SECONDS = 30.0


class Auditor:
    """It joins the other ranks once there is a process group, which may be inside the block."""

    def __init__(self, settings: Audit, steps_before: int = 0) -> None:
        session = current_scope().session
        assert session is not None
        self.settings, self._session = settings, session
        self.traffic = Traffic(
            self.heartbeat, self._written, self._called, session.unverified, not steps_before
        )
        self._steps_before, self._watching = steps_before, contextlib.ExitStack()
        Lockstep.blocks += 1
        self._block, self._thread = Lockstep.blocks, threading.get_ident()
        self._joined: tuple[Heartbeat, ValueSampler] | None = None
        self._leader: int | None = None
        self._followers: set[int] = set()

    def heartbeat(self) -> Heartbeat | None:
        if self._joined is None and _has_other_ranks():
            audit_store = AuditStore(self._block, self.settings.timeout)
            in_flight, unverified = self.traffic.is_in_flight, self._session.unverified
            values = ValueSampler(audit_store, self.settings, self._thread, in_flight, unverified)
            values.start_after(self._steps_before)
            self._joined = Heartbeat(audit_store, self._thread), values
        return self._joined[0] if self._joined else None

    def values(self) -> ValueSampler | None:
        """Also the moment at which this rank raises another's failure."""
        if not self.traffic.is_the_jobs_thread() or not self.heartbeat() or not self._joined:
            return None
        self._joined[0].check()
        return self._joined[1]

    def counts(self) -> tuple[int, int]:
        """How many collectives were matched, and how many values were submitted."""
        if self._joined is None:
            return 0, 0
        heartbeat, values = self._joined
        calls = sum(
            min(each.arrivals, each.complete) for each in heartbeat.matcher.channels.values()
        )
        return calls, sum(comparison.values_submitted for comparison in values.comparisons.values())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.heartbeat()
        try:
            with self._watching as watching:
                watching.enter_context(self._joining_at_init())
                watching.enter_context(self.traffic.intercepted())
                watching.enter_context(register_optimizer_step_pre_hook(self._before_update))
                try:
                    yield
                except SystemExit as ending:
                    if ending.code in (None, 0):
                        self._finish()
                    raise
            self._finish()
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            if self._joined:
                self._joined[0].close()

    def step_aside(self) -> None:
        """Stop watching. The last update is compared when `running` ends."""
        self._watching.close()
        if self._joined:
            self._joined[0].step_aside()
            self._joined[1].takes_buffers = False

    def _joining_at_init(self) -> contextlib.AbstractContextManager[None]:
        """So that even a rank that calls no collective can say when it leaves."""
        patches = Patches()

        @patches.wrap(dist.distributed_c10d, "_update_default_pg")
        def update_and_join(update: Callable[..., None], pg: dist.ProcessGroup | None) -> None:
            if pg is None and self._joined:
                self._joined[1].destroyed_groups += ranks_of_groups()
            update(pg)
            self.heartbeat()

        return patches.applied()

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not (values := self.values()):
            return
        values.optimizer_steps(optimizer)
        # Ranks may have different numbers of optimizers, so the steps of only one are counted.
        if self._leader in (None, id(optimizer)) or id(optimizer) in self._followers:
            self._leader, self._followers = id(optimizer), set()
            values.step_ends()
            for comparison in list(values.comparisons.values()):
                self._submit(comparison, f"step {values.steps}")
        else:
            self._followers.add(id(optimizer))

    def graph_replayed(self) -> None:
        if self._joined:
            self._session.unverified("the audit does not see into the replay of a CUDA graph")
            self._joined[1].graph_replayed()

    def _written(self, tensor: torch.Tensor) -> None:
        if self._joined:
            self._joined[1].withdraw(tensor)

    def _called(self, channel: Channel) -> None:
        if self._joined and channel.arrivals % _CALLS_PER_BATCH == 0:
            for comparison in list(self._joined[1].comparisons.values()):
                if set(comparison.ranks) <= set(channel.ranks):
                    self._submit(comparison, f"{channel.name}/{channel.arrivals}")

    def _submit(self, comparison: AxisComparison, title: str) -> None:
        if not (comparison.is_closed or is_capturing()):  # The next batch will take these too.
            comparison.submit(title)
            self._report(comparison)

    def _report(self, comparison: AxisComparison) -> None:
        if comparison.is_closed or (verdict := comparison.verdict()) is None:
            return
        # From here on, nearly everything would differ.
        comparison.is_closed, comparison.batch = True, []
        if self._session.on_error == "raise":
            self._session.found(verdict)
            raise error_for(verdict)
        self._session.warn(verdict)
        self._unverified(
            f"values are not compared on `{comparison.axis}` after the first that differs"
        )

    def _finish(self) -> None:
        if not (values := self.values()) or not (heartbeat := self.heartbeat()):
            if dist.is_initialized() and dist.get_world_size() > 1:
                self._unverified("nothing is audited on a fake process group")
            return
        values.block_ends()
        if is_capturing():
            self._unverified("the audit ends inside a CUDA graph's capture, and reads no value")
        else:
            for comparison in values.comparisons.values():
                comparison.submit("end")
        heartbeat.leave("left the audited block", has_failed=False)
        while slots := heartbeat.matcher.oldest_pending():
            heartbeat.matcher.wait(slots[0], heartbeat.check)
        for comparison in values.comparisons.values():
            is_whole = comparison.is_closed or self._await_verdict(heartbeat, comparison)
            self._report(comparison)
            if not comparison.is_closed and (not is_whole or comparison.has_gaps()):
                self._unverified(f"some values were not seen on every rank of `{comparison.axis}`")
            comparison.close()
        heartbeat.listen()
        heartbeat.check()
        heartbeat.matcher.close()
        if heartbeat.matcher.has_let_go:
            self._unverified("some calls are not matched, since ranks end a step at different ones")

    def _await_verdict(self, heartbeat: Heartbeat, comparison: AxisComparison) -> bool:
        audit_store, next_look = heartbeat.audit_store, time.monotonic() + 0.1

        def is_over() -> bool:
            nonlocal next_look
            heartbeat.check()
            if comparison.is_judged():
                return True
            if time.monotonic() < next_look:
                return False
            next_look = time.monotonic() + max(0.1, len(comparison.ranks) / 100)
            statuses = audit_store.statuses(comparison.ranks).values()
            ended = sum(each.has_left(audit_store.block) or each.is_gone() for each in statuses)
            return ended == len(comparison.ranks)

        poll(is_over, min(_VERDICT_SECONDS, self.settings.timeout))
        return comparison.is_judged()

    def _abandon(self, error: BaseException) -> None:
        """Tell the other ranks, and raise the real cause of a lost connection."""
        if not (heartbeat := self._joined and self._joined[0]):
            return
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return
        try:
            if isinstance(error, SpmdTypeError) and ECHO not in vars(error):
                found = error.diagnostic
                note = f"found on {format_ranks([heartbeat.audit_store.rank])}"
                is_shared = CODES[found.code].layer is Layer.RANKS
                notes = found.notes if is_shared else (*found.notes, note)
                heartbeat.announce(Failure(dataclasses.replace(found, notes=notes), is_echo=True))
            summary = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            heartbeat.leave(f"raised {summary}", has_failed=True)
            heartbeat.listen()
        except dist.DistError as lost:
            heartbeat.announce(hangs.store_lost(lost, None))
        is_lost = isinstance(error, dist.DistNetworkError) or lost_a_peer(str(error))
        if is_lost and not isinstance(error, SpmdTypeError):
            heartbeat.check()

    def _unverified(self, reason: str) -> None:
        self._session.findings._add_unverified(reason, None)


def come_back_together(step: int, settings: Audit) -> bool:
    """If some ranks matched calls that others made unaudited, they would wait for ever."""
    if not _has_other_ranks():
        return True
    try:
        audit_store = AuditStore(Lockstep.blocks, settings.timeout)
        return audit_store.meet(f"return/{step}", min(_RETURN_SECONDS, settings.timeout))
    except dist.DistError:
        return False


def _has_other_ranks() -> bool:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    return "fake" not in str(dist.get_backend())
