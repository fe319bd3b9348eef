"""How failures on real ranks reach the caller."""

import concurrent.futures
import ctypes
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types._launch.failures import format_ranks
from spmd_types.testing import RankDied, RankError, RankPool, RankTimeout, run

TP = {"tp": 2}
LONG = 300


def count_ranks(mesh):
    ones = torch.ones(())
    dist.all_reduce(ones)
    return ones.item()


def on_last_rank(mesh, action):
    if dist.get_rank() == dist.get_world_size() - 1:
        action()
    return count_ranks(mesh)


def test_an_exception_carries_its_rank_and_both_tracebacks():
    with pytest.raises(KeyError, match="absent") as caught:
        run(on_last_rank, lambda: {}["absent"], mesh={"dp": 2, "tp": 2})
    report = caught.value.__cause__
    assert (type(report), report.rank) == (RankError, 3)
    assert f'File "{__file__}"' in report.worker_traceback
    assert "    action()" in report.worker_traceback
    assert "run(on_last_rank" in report.caller_traceback
    assert run(count_ranks, mesh={"dp": 2, "tp": 2}) == [4] * 4


def test_a_type_error_keeps_its_class_and_diagnostic():
    def contradict():
        x = spmd.assert_type(torch.ones(1), {"tp": spmd.R})
        spmd.assert_type(x, {"tp": spmd.I})

    with pytest.raises(spmd.SpmdTypeError) as caught:
        run(on_last_rank, contradict, mesh=TP)
    where = caught.value.diagnostic.location
    assert (where.file, where.line) == (__file__, contradict.__code__.co_firstlineno + 2)


class Picky(Exception):
    def __init__(self, layer, reason):
        super().__init__(f"{layer}: {reason}")
        self.layer = layer


def throw(make):
    raise make()


def fail_an_assert():
    sizes = [1, 2]
    assert sizes == [1, 3]


@pytest.mark.parametrize(
    ("action", "kind", "text"),
    [
        (lambda: throw(lambda: Picky(3, "bad")), Picky, "3: bad"),
        (lambda: throw(lambda: ValueError(threading.Lock())), RankError, "ValueError: <unlocked"),
        (lambda: sys.exit(3), RankError, "SystemExit: 3"),
        (lambda: pytest.fail("on purpose"), pytest.fail.Exception, "on purpose"),
        (fail_an_assert, AssertionError, r"\[1, 2\] == \[1, 3\]"),
    ],
)
def test_awkward_exceptions_arrive(action, kind, text):
    with pytest.raises(kind, match=text) as caught:
        run(on_last_rank, action, mesh=TP)
    assert type(caught.value) is kind


def test_the_first_cause_wins_over_a_broken_connection_that_is_reported_sooner(tmp_path):
    def step(mesh):
        if dist.get_rank() == 1:
            while not (tmp_path / "broken").exists():
                time.sleep(0.01)
            time.sleep(0.1)
            raise ValueError("the cause")
        (tmp_path / "broken").touch()
        raise RuntimeError("[gloo/transport/tcp/pair.cc:544] Connection closed by peer")

    with pytest.raises(ValueError, match="the cause"):
        run(step, mesh=TP)


@pytest.mark.parametrize(
    ("action", "exitcode", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), -9, "killed by SIGKILL"),
        (lambda: os._exit(7), 7, "exited with status 7"),
    ],
)
def test_a_dead_rank_is_blamed_and_not_the_ranks_that_lost_it(action, exitcode, text):
    with pytest.raises(RankDied, match=text) as caught:
        run(on_last_rank, action, mesh=TP)
    assert (caught.value.rank, caught.value.exitcode) == (1, exitcode)
    assert run(count_ranks, mesh=TP) == [2, 2]


def test_a_timeout_shows_every_ranks_stack():
    def hold_the_gil():
        ctypes.PyDLL(None).sleep(LONG)

    def step(mesh):
        while dist.get_rank() == 1:
            hold_the_gil()
        if dist.get_rank() != 3:
            count_ranks(mesh)

    with pytest.raises(RankTimeout, match="within 3 seconds") as caught:
        run(step, mesh={"dp": 4}, timeout=3)
    stacks = caught.value.stacks
    assert "hold_the_gil()" in stacks[1]
    assert "dist.all_reduce(ones)" in stacks[0]
    assert "ranks 0, 2:\n" in str(caught.value)
    assert "rank 3: returned already" in str(caught.value)
    assert run(count_ranks, mesh={"dp": 4}) == [4] * 4


def test_futures_are_standard(spmd_pool, tmp_path):
    def wait_for_the_gate(mesh):
        while not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return "through"

    pool, called = spmd_pool(2), threading.Event()
    gated = pool.submit(wait_for_the_gate, mesh=TP)
    dropped = pool.submit(lambda mesh: (tmp_path / "ran").touch(), mesh=TP)
    failing = pool.submit(lambda mesh: 1 / 0, mesh=TP)
    last = pool.submit(count_ranks, mesh=TP)
    last.add_done_callback(lambda _: called.set())
    with pytest.raises(concurrent.futures.TimeoutError):
        gated.result(0.01)
    assert dropped.cancel()
    (tmp_path / "gate").touch()
    assert len(list(concurrent.futures.as_completed([gated, dropped, failing, last], LONG))) == 4
    assert called.wait(LONG)
    assert (gated.result(), last.result()) == (["through"] * 2, [2, 2])
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert "failing = pool.submit(" in str(failing.exception().__cause__)
    assert not (tmp_path / "ran").exists()


def test_closing_ends_the_ranks_and_the_calls():
    pool = RankPool(1)
    (pid,) = pool.run(lambda mesh: os.getpid(), mesh={"tp": 1})
    futures = [pool.submit(lambda mesh: time.sleep(LONG), mesh={"tp": 1}) for _ in range(2)]
    pool.close()
    for future in futures:
        with pytest.raises(concurrent.futures.CancelledError):
            future.result(0)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit(count_ranks, mesh={"tp": 1})


def test_leaving_a_pools_block_finishes_its_calls():
    with RankPool(1) as pool:
        future = pool.submit(count_ranks, mesh={"tp": 1})
    assert future.result(0) == [1]


def test_ranks_are_written_as_ranges():
    assert format_ranks([8, 0, 1, 2, 3]) == "ranks 0-3, 8"
    assert format_ranks([2]) == "rank 2"
