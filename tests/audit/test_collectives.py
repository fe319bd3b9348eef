"""The matching of collectives, on real ranks: each fault beside its correct twin."""

import linecache
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import spmd_types as spmd
from spmd_types import Audit, I, P, R, S, V
from spmd_types.testing import RankDied, run

TP = {"tp": 2}
FOUR = {"tp": 4}


def audited(body, *args, mesh, audit=True, **options):
    """What `body` returns on each rank, or the diagnostic that it ends with."""

    def outcome(mesh):
        try:
            with spmd.typecheck("permissive", audit=audit):
                return body(mesh, *args)
        except spmd.SpmdTypeError as error:
            return error.diagnostic

    return run(outcome, mesh=mesh, timeout=120, **options)


def refused(body, *args, mesh, audit=True, **options):
    """The diagnostic, and the line that it points to."""

    def step(mesh):
        with spmd.typecheck("permissive", audit=audit):
            body(mesh, *args)

    with pytest.raises(spmd.SpmdTypeError) as caught:
        run(step, mesh=mesh, timeout=120, **options)
    found = caught.value.diagnostic
    return found, linecache.getline(found.location.file, found.location.line).strip()


def ones(mesh, *shape, **options):
    with spmd.no_typecheck():
        return spmd.assert_type(torch.ones(shape, device=mesh.device_type, **options), V)


def test_a_collective_that_one_rank_skips(backend):
    def body(mesh, skipper):
        x = ones(mesh, 2)
        if dist.get_rank() != skipper:
            dist.all_reduce(x)
        return x.tolist()

    assert audited(body, None, mesh=FOUR, backend=backend) == [[4, 4]] * 4
    found, source = refused(body, 2, mesh=FOUR, backend=backend)
    assert (found.code, source) == ("SPMD603", "dist.all_reduce(x)")
    assert found.message.startswith("rank 2 never came to all_reduce(float32[2], SUM)")
    # The first rank that comes reports it, and the others may still be on their way.
    assert any(": came to all_reduce" in note for note in found.notes)
    assert "rank 2: left the audited block" in found.notes


def test_a_skipped_collective_is_traced_past_others_that_look_like_it():
    def body(mesh):
        if dist.get_rank() == 0:
            dist.all_reduce(ones(mesh, 2))
        dist.all_reduce(ones(mesh, 2))

    line = body.__code__.co_firstlineno + 2
    assert f"test_collectives.py:{line} on rank 0" in refused(body, mesh=TP)[0].notes[-1]


def test_two_collectives_in_different_orders(backend):
    def body(mesh, swapper):
        x, y = ones(mesh, 2), ones(mesh, 2)
        if dist.get_rank() == swapper:
            dist.broadcast(y, 0)
        dist.all_reduce(x)
        if dist.get_rank() != swapper:
            dist.broadcast(y, 0)
        return x.tolist()

    assert audited(body, None, mesh=FOUR, backend=backend) == [[4, 4]] * 4
    found, source = refused(body, 1, mesh=FOUR, backend=backend)
    assert (found.code, found.axis, source) == ("SPMD602", "tp", "dist.broadcast(y, 0)")
    assert found.location.line == body.__code__.co_firstlineno + 3
    assert found.notes[0].startswith("ranks 0, 2-3: all_reduce(float32[2], SUM)")
    assert found.notes[1].startswith("rank 1: broadcast(float32[2], root 0)")


def test_two_groups_in_different_orders(backend):
    def body(mesh, swappers):
        x = ones(mesh, 2)
        for axis in ("tp", "dp") if dist.get_rank() in swappers else ("dp", "tp"):
            dist.all_reduce(x, group=mesh.get_group(axis))
        return x.tolist()

    mesh = {"dp": 2, "tp": 2}
    assert audited(body, (), mesh=mesh, backend=backend) == [[4, 4]] * 4
    found, source = refused(body, (1, 2), mesh=mesh, backend=backend)
    assert (found.code, source) == ("SPMD604", "dist.all_reduce(x, group=mesh.get_group(axis))")
    assert found.message == "ranks 0-3 wait for each other in different collectives"
    assert [note[:23] for note in found.notes] == [
        "ranks 0, 3: waiting in ",
        "ranks 1-2: waiting in a",
    ]


def exchange(mesh, odd):
    dist.all_to_all_single(torch.empty(2 + odd), ones(mesh, 2), [1 + odd, 1], [1, 1])


def transfer(mesh, odd):
    (dist.recv if dist.get_rank() else dist.send)(ones(mesh, 2 + odd), 1 - dist.get_rank())


MISMATCHES = {
    "shape": (lambda m, odd: dist.all_reduce(ones(m, 2 + odd)), "float32[3]"),
    "layout": (lambda m, odd: dist.all_reduce(ones(m, 2 + odd, 3 - odd)), "float32[3, 2]"),
    "dtype": (lambda m, odd: dist.all_reduce(ones(m, 2, dtype=int if odd else None)), "int64[2]"),
    "op": (
        lambda m, odd: dist.all_reduce(ones(m, 2), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "MAX",
    ),
    "root": (lambda m, odd: dist.broadcast(ones(m, 2), int(odd)), "root 1"),
    "dst": (lambda m, odd: spmd.all_reduce(ones(m, 2), "tp", dst=I if odd else R), "to I"),
    "dim": (lambda m, odd: spmd.all_gather(ones(m, 2, 2), "tp", src=S(int(odd)), dst=R), "S(1)"),
    "async": (lambda m, odd: dist.all_reduce(ones(m, 2 + odd), async_op=True).wait(), "[3]"),
    "functional": (lambda m, odd: functional.all_reduce(ones(m, 2 + odd), "sum", m) + 1, "[3]"),
    "paused": (spmd.no_typecheck(lambda m, odd: dist.all_reduce(torch.ones(2 + odd))), "[3]"),
    "splits": (exchange, "expecting [2, 1]"),
    "transfer": (transfer, "recv(float32[3])"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_calls_that_do_not_match(name):
    call, words = MISMATCHES[name]
    assert audited(lambda mesh: (call(mesh, False), "done")[1], mesh=TP) == ["done"] * 2
    found, _ = refused(lambda mesh: call(mesh, dist.get_rank() == 1), mesh=TP)
    assert found.code == "SPMD602"
    assert found.notes[1].startswith("rank 1: ")
    assert words in found.notes[1]
    assert words not in found.notes[0]


def test_mismatched_shapes_end_every_rank_with_one_diagnostic(backend):
    def body(mesh, odd):
        with spmd.no_typecheck():
            x = torch.ones(3 if dist.get_rank() == odd else 2, device=mesh.device_type)
        return spmd.all_gather(spmd.assert_type(x, V), "tp", src=S(0), dst=R).numel()

    assert audited(body, None, mesh=FOUR, backend=backend) == [8] * 4
    found, source = refused(body, 3, mesh=FOUR, backend=backend)
    assert source.startswith("return spmd.all_gather(")
    assert [note.partition(")")[0] for note in found.notes] == [
        "ranks 0-2: all_gather(float32[2]",
        "rank 3: all_gather(float32[3]",
    ]


def test_types_on_other_axes_are_matched():
    def body(mesh, odd):
        types = {"dp": P if dist.get_rank() == odd else V, "tp": P}
        dist.all_reduce(spmd.assert_type(torch.rand(2), types), group=mesh.get_group("tp"))

    assert audited(body, None, mesh={"dp": 2, "tp": 2}) == [None] * 4
    assert "{dp: P, tp: P}" in refused(body, 1, mesh={"dp": 2, "tp": 2})[0].notes[1]


def test_a_rank_killed_in_mid_step(backend, tmp_path):
    def step(mesh, victim):
        x = ones(mesh, 2)
        try:
            with spmd.typecheck(audit=True):
                if dist.get_rank() == victim:
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.all_reduce(x)
        except spmd.SpmdTypeError as error:
            (tmp_path / "said").write_text(str(error))
        return x.tolist()

    assert run(step, None, mesh=FOUR, backend=backend) == [[4, 4]] * 4
    with pytest.raises(RankDied, match="rank 2 died") as caught:
        run(step, 2, mesh=FOUR, backend=backend)
    assert caught.value.exitcode == -signal.SIGKILL


def test_a_rank_that_is_late_is_shown_where_it_is():
    def body(mesh, seconds):
        if dist.get_rank() == 1:
            time.sleep(seconds)
        dist.barrier()

    assert audited(body, 0.5, mesh=TP) == [None] * 2
    found, source = refused(body, 600, mesh=TP, audit=Audit(timeout=3))
    assert found.message == "rank 1 did not come to barrier() over `tp` within 3 seconds"
    assert source == "dist.barrier()"
    assert found.notes[1].startswith("rank 1: running at ")
    assert f"test_collectives.py:{body.__code__.co_firstlineno + 2}," in found.notes[1]


def test_a_type_error_on_one_rank_ends_all_with_that_diagnostic():
    def body(mesh):
        if dist.get_rank() == 2:
            spmd.assert_type(torch.rand(2), P).exp()
        dist.barrier()

    found = audited(body, mesh=FOUR)
    assert len({(each.code, each.message, each.location) for each in found}) == 1
    assert (found[0].code, found[0].notes[-1]) == ("SPMD103", "found on rank 2")


def test_an_exception_is_blamed_and_not_the_ranks_that_missed_its_rank():
    def step(mesh):
        with spmd.typecheck(audit=True):
            1 / (dist.get_rank() - 1)
            dist.barrier()

    with pytest.raises(ZeroDivisionError):
        run(step, mesh=TP)


def test_an_asynchronous_call_does_not_wait_for_the_other_ranks(tmp_path):
    def body(mesh):
        groups = [dist.new_group(), dist.new_group()]
        tensors = [ones(mesh, 2), ones(mesh, 3)]
        while dist.get_rank() == 1 and not (tmp_path / "issued").exists():
            time.sleep(0.01)
        order = (0, 1) if dist.get_rank() == 0 else (1, 0)
        works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]
        (tmp_path / "issued").touch()
        for work in works:
            work.wait()
        return [tensor.tolist() for tensor in tensors]

    assert audited(body, mesh=TP) == [[[2, 2], [2, 2, 2]]] * 2


def test_correct_calls_that_differ_by_rank_pass():
    def body(mesh):
        rank, names = dist.get_rank(), [None, None]
        dist.all_gather_object(names, "x" * (1 + 50 * rank))
        dist.broadcast(torch.zeros(4) if rank else ones(mesh, 2, 2), 0)
        dist.all_reduce(torch.zeros(1) if rank else ones(mesh))
        dist.gather(ones(mesh, 2), None if rank else [torch.empty(2), torch.empty(2)])
        uneven = torch.empty(2 + 2 * rank)
        dist.all_to_all_single(uneven, ones(mesh, 3), [1 + rank] * 2, [1, 2])
        received = torch.empty(2)
        pair = [(dist.isend, ones(mesh, 2)), (dist.irecv, received)]
        for work in dist.batch_isend_irecv([dist.P2POp(*each, 1 - rank) for each in pair]):
            work.wait()
        for _ in range(2):
            dist.recv(received) if rank else dist.send(ones(mesh, 2), 1)
        return len(names[1]), uneven.sum().item(), received.tolist()

    assert audited(body, mesh=TP) == [(51, 2, [1, 1]), (51, 4, [1, 1])]


def test_a_rank_that_is_stuck_in_ddps_reducer_is_ended():
    def body(mesh, idler):
        from spmd_types._audit import heartbeat

        heartbeat._STUCK_SECONDS, usual = 0.5, heartbeat._STUCK_SECONDS
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if dist.get_rank() != idler:
            spmd.assert_type(model(ones(mesh, 2)).sum(), P).backward()
        heartbeat._STUCK_SECONDS = usual

    assert audited(body, None, mesh=TP) == [None] * 2
    found, source = refused(body, 1, mesh=TP)
    assert found.message.startswith("rank 1 never came to all_reduce(float32[6], SUM)")
    assert source.endswith(".backward()")


def test_a_pool_is_fit_for_use_after_an_audit_that_left_its_ranks_out_of_step():
    def dangle(mesh):
        if dist.get_rank() == 0:
            dist.all_reduce(ones(mesh, 5), async_op=True)

    def enter_alone(mesh):
        with spmd.typecheck(audit=dist.get_rank() == 0):
            pass

    def total(mesh):
        return spmd.all_reduce(ones(mesh, 2), "tp", dst=R).tolist()

    assert audited(dangle, mesh=TP)[0].code == "SPMD603"
    assert audited(total, mesh=TP) == [[2, 2]] * 2
    run(enter_alone, mesh=TP)
    assert audited(total, mesh=TP) == [[2, 2]] * 2


def test_nothing_is_left_behind_in_pytorch_or_in_the_store():
    def step(mesh):
        store, wait, counts = (
            dist.distributed_c10d._get_default_store(),
            vars(dist.Work)["wait"],
            [],
        )
        for _ in range(3):
            with spmd.typecheck(audit=True):
                for _ in range(20):
                    spmd.assert_type(spmd.all_reduce(ones(mesh, 2), "tp", dst=R), R)
            dist.barrier()
            counts.append(store.num_keys())
            dist.barrier()
        hooked = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
        return counts[2] - counts[0], vars(dist.Work)["wait"] is wait, hooked

    assert run(step, mesh=TP) == [(0, True, False)] * 2
