"""Replays that start ahead of their turn must come to what they would in it."""

import pytest

from spmd_types._dryrun import job
from spmd_types._dryrun.process import ReplayProcess

SCRIPT = """
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    weight = spmd.assert_type(nn.Parameter(torch.ones(2)), {dist.group.WORLD: V})
    spmd.assert_type(weight.sum(), {dist.group.WORLD: P}).backward()
    torch.optim.SGD([weight]).step()
    note = "none"
"""
SENT = """
    notes = [f"from {rank}"]
    dist.broadcast_object_list(notes, 0)
    note = notes[0]
"""
SAVED = """
    if rank == 0:
        open("note", "w").write("from 0")
    dist.barrier()
    note = open("note").read()
"""
SHOWN = """
    print("rank", rank, "has", note)
"""


@pytest.fixture
def started(monkeypatch):
    """Each process: its rank, and whether it was ahead."""
    processes = []

    def start(request, *, is_ahead=False):
        processes.append((request.rank, is_ahead))
        return ReplayProcess(request, is_ahead=is_ahead)

    monkeypatch.setattr(job, "ReplayProcess", start)
    monkeypatch.setattr(job, "SECONDS_BEFORE_OVERLAP", 0)
    monkeypatch.setattr(job.os, "cpu_count", lambda: 2)
    return processes


def shown(ran):
    return [line for line in ran.err.splitlines() if line.startswith("rank")]


def test_ranks_that_need_nothing_of_each_other_overlap(check, started):
    ran = check(SCRIPT, SHOWN, options=["--ranks", "all"]).assert_clean()
    assert started == [(0, False), (1, True), (2, True), (3, True)]
    assert shown(ran) == [f"rank {rank} has none" for rank in range(4)]


@pytest.mark.parametrize("passing", [SENT, SAVED], ids=["sent", "saved"])
def test_one_that_has_missed_something_is_replayed_again(passing, check, started):
    ran = check(SCRIPT, passing, SHOWN).assert_clean()
    assert started == [(0, False), (3, True), (3, False)]
    assert shown(ran) == ["rank 0 has from 0", "rank 3 has from 0"]


def test_what_ran_ahead_of_a_failure_is_not_shown(check, started):
    ran = check(SCRIPT, SHOWN, "\nassert rank\n")
    assert (ran.status, shown(ran)) == (2, ["rank 0 has none"])
    assert started == [(0, False), (3, True)]


def test_a_rank_that_dies_ahead_of_its_turn(check, started):
    ran = check(SCRIPT, "\nif rank:\n    os.kill(os.getpid(), 9)\n")
    assert ran.status == 2 and "rank 3 died" in ran.err
    assert started == [(0, False), (3, True)]


@pytest.mark.parametrize("option", ["--real", "--allow-writes"])
def test_real_values_and_files_wait_their_turn(option, check, started):
    check(SCRIPT, options=[option]).assert_clean()
    assert started == [(0, False), (3, False)]
