import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as dist_nn
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import spmd_types as spmd
from spmd_types import I, P, R, V
from spmd_types._checker.context import Checking
from spmd_types._checker.events import Observer
from spmd_types.testing import run
from tests.helpers import refused

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def typed(tp, dp=V, **options):
    return spmd.assert_type(torch.randn(4, **options), {"dp": dp, "tp": tp})


def kinds(tensor):
    return list(spmd.get_local_type(tensor).values())


def waited(result):
    return result.wait() if isinstance(result, dist.Work) else result


def in_place(call):
    return lambda x, g: (waited(call(x, g)), x)[1]


def into(size, call):
    def collective(x, g):
        out = torch.empty(size)
        waited(call(out, x, g))
        return out

    return collective


def into_list(size, call):
    def collective(x, g):
        out = [torch.empty(size) for _ in range(2)]
        waited(call(out, x, g))
        return out[1]

    return collective


def halves(x):
    return list(x.chunk(2))


def first(g):
    return dist.get_global_rank(g, 0)


def coalesced(x, g):
    with dist._coalescing_manager(g):
        dist.all_reduce(x, group=g)


def options(op):
    chosen = dist.AllreduceOptions()
    chosen.reduceOp = op
    return chosen


def operator(x, g):
    torch.ops.c10d.allreduce_([x], g.boxed(), torch.classes.c10d.ReduceOp(), None)[1].wait()


SUM, SUM_SCATTER, AVERAGE, COPY, MOVE = (
    {P: R, V: R, R: "SPMD111", I: "SPMD111"},
    {P: V, V: V, R: "SPMD111", I: "SPMD111"},
    {P: R, V: R, R: R},
    {P: "SPMD110", V: R, R: R},
    {P: "SPMD110", V: V, R: V},
)
CALLS = {
    "all_reduce": (SUM, in_place(lambda x, g: dist.all_reduce(x, group=g))),
    "all_reduce async": (SUM, in_place(lambda x, g: dist.all_reduce(x, group=g, async_op=True))),
    "all_reduce avg": (AVERAGE, in_place(lambda x, g: dist.all_reduce(x, ReduceOp.AVG, g))),
    "all_reduce max": (COPY, in_place(lambda x, g: dist.all_reduce(x, ReduceOp.MAX, g))),
    "all_reduce_coalesced": (SUM, in_place(lambda x, g: dist.all_reduce_coalesced([x], group=g))),
    "coalescing": (SUM, in_place(coalesced)),
    "reduce": (SUM_SCATTER, in_place(lambda x, g: dist.reduce(x, first(g), group=g))),
    "broadcast": (COPY, in_place(lambda x, g: dist.broadcast(x, first(g), g))),
    "_broadcast_coalesced": (COPY, in_place(lambda x, g: dist._broadcast_coalesced(g, [x], 99, 0))),
    "all_gather": (COPY, into_list(4, dist.all_gather)),
    "all_gather_into_tensor": (COPY, into(8, dist.all_gather_into_tensor)),
    "gather": (MOVE, into_list(4, lambda o, x, g: dist.gather(x, o, first(g), g))),
    "scatter": (MOVE, into(2, lambda o, x, g: dist.scatter(o, halves(x), first(g), g))),
    "reduce_scatter": (
        SUM_SCATTER,
        into(2, lambda o, x, g: dist.reduce_scatter(o, halves(x), group=g)),
    ),
    "reduce_scatter_tensor": (
        SUM_SCATTER,
        into(2, lambda o, x, g: dist.reduce_scatter_tensor(o, x, group=g)),
    ),
    "all_to_all": (MOVE, into_list(2, lambda o, x, g: dist.all_to_all(o, halves(x), g))),
    "all_to_all_single": (MOVE, into(4, lambda o, x, g: dist.all_to_all_single(o, x, group=g))),
    "group.allreduce": (SUM, in_place(lambda x, g: g.allreduce([x]))),
    "group.allreduce max": (COPY, in_place(lambda x, g: g.allreduce(x, ReduceOp.MAX))),
    "group.allreduce keywords": (
        COPY,
        in_place(lambda x, g: g.allreduce(tensors=[x], opts=options(ReduceOp.MIN))),
    ),
    "group.broadcast": (COPY, in_place(lambda x, g: g.broadcast(x, 0))),
    "group.allgather": (COPY, into_list(4, lambda o, x, g: g.allgather([o], [x]))),
    "group._allgather_base": (COPY, into(8, lambda o, x, g: g._allgather_base(o, x))),
    "group.reduce_scatter": (
        SUM_SCATTER,
        into(2, lambda o, x, g: g.reduce_scatter([o], [halves(x)])),
    ),
    "group.alltoall_base": (MOVE, into(4, lambda o, x, g: g.alltoall_base(o, x, [], []))),
    "c10d.allreduce_": (SUM, in_place(operator)),
    "c10d._allgather_base_": (
        COPY,
        into(8, lambda o, x, g: torch.ops.c10d._allgather_base_(o, x, g.boxed())[1].wait()),
    ),
    "funcol.all_reduce": (SUM, lambda x, g: funcol.all_reduce(x, "sum", g)),
    "funcol.all_reduce wait": (AVERAGE, lambda x, g: funcol.all_reduce(x, "avg", g).wait()),
    "funcol.coalesced": (SUM, lambda x, g: funcol.all_reduce_coalesced([x], "sum", g)[0]),
    "funcol.broadcast": (COPY, lambda x, g: funcol.broadcast(x, 0, g)),
    "funcol.all_gather": (COPY, lambda x, g: funcol.all_gather_tensor(x, 0, g)),
    "funcol.all_gather dim 1": (COPY, lambda x, g: funcol.all_gather_tensor(x.view(2, 2), 1, g)),
    "funcol.reduce_scatter": (
        SUM_SCATTER,
        lambda x, g: funcol.reduce_scatter_tensor(x.view(2, 2), "sum", 1, g),
    ),
    "funcol.all_to_all": (MOVE, lambda x, g: funcol.all_to_all_single(x, None, None, g)),
    "funcol.permute": (MOVE, lambda x, g: funcol.permute_tensor(x, [1, 0], g)),
    "nn.all_reduce": (SUM, lambda x, g: dist_nn.all_reduce(x, group=g)),
    "nn.broadcast": (COPY, lambda x, g: dist_nn.broadcast(x, first(g), g)),
    "nn.reduce": (SUM_SCATTER, lambda x, g: dist_nn.reduce(x, first(g), group=g)),
    "nn.all_gather": (COPY, lambda x, g: dist_nn.all_gather(x, g)[1]),
    "nn.gather": (MOVE, lambda x, g: dist_nn.gather(x, 0, g)[1]),
    "nn.scatter": (MOVE, lambda x, g: dist_nn.scatter(halves(x), 0, g)),
    "nn.reduce_scatter": (
        SUM_SCATTER,
        lambda x, g: dist_nn.reduce_scatter(torch.empty(2), halves(x), group=g),
    ),
    "nn.all_to_all_single": (
        MOVE,
        lambda x, g: dist_nn.all_to_all_single(torch.empty(4), x, group=g),
    ),
}


class Counter(Observer):
    def __init__(self):
        self.events = []

    def before_collective(self, collective):
        self.events.append("before")

    def after_collective(self, collective, result):
        self.events.append("after")


@pytest.mark.parametrize("name", CALLS)
def test_the_table(mesh, name):
    results, call = CALLS[name]
    group, counter = mesh.get_group("tp"), Counter()
    for given, wanted in results.items():
        code = wanted if isinstance(wanted, str) else None
        with Checking(observers=lambda: [counter]), refused(code), warnings.catch_warnings():
            warnings.simplefilter("error", spmd.SpmdTypeWarning)
            counter.events.clear()
            assert kinds(call(typed(given), group) * 2) == [V, wanted]
            assert counter.events == ["before", "after"]


def _compare_with_values(mesh, names):
    group, outcomes = mesh.get_group("tp"), {}
    torch.manual_seed(dist.get_rank())
    for name in names:
        with spmd.set_current_mesh(mesh), spmd.typecheck():
            result = CALLS[name][1](typed(V), group) * 1
        dist.all_gather(copies := [torch.empty(result.shape) for _ in range(2)], result, group)
        outcomes[name] = (kinds(result)[-1] is R, torch.equal(*copies))
    return outcomes


def test_results_are_equal_on_real_ranks_just_when_they_are_r():
    # Left out: what gloo lacks, and calls that only their root may make as they are written here.
    left_out = ("avg", "wait", "gather", "scatter", "all_to_all", "permute")
    names = [name for name in CALLS if name.split(".")[-1].split()[-1] not in left_out]
    for outcomes in run(_compare_with_values, names, mesh={"dp": 2, "tp": 2}):
        assert {name for name, (is_r, equal) in outcomes.items() if is_r != equal} == set()


def test_patches_are_undone(mesh):
    before = dict(vars(dist.ProcessGroup))
    with spmd.typecheck():
        assert vars(dist.ProcessGroup) != before
    assert vars(dist.ProcessGroup) == before


DIFFERENTIABLE = [name for name in CALLS if name.startswith("nn.")] + [
    f"funcol.{name}" for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_differentiable_forms_give_the_gradient_of_their_input(mesh, name):
    call, group = CALLS[name][1], mesh.get_group("tp")
    with spmd.typecheck(on_error="collect") as found:
        weight = typed(R, dp=R, requires_grad=True)
        loss = (call(weight * typed(V), group).flatten()[:2] * typed(V)[:2]).sum()
        spmd.assert_type(loss, {"dp": P, "tp": P}).backward()
        assert kinds(weight.grad) == [P, P]
    assert not found.diagnostics


@pytest.mark.parametrize("name", ["nn.all_gather", "nn.broadcast", "funcol.all_gather"])
def test_differentiable_forms_refuse_an_invariant_input(mesh, name):
    with spmd.typecheck(), refused("SPMD102"):
        CALLS[name][1](typed(I, requires_grad=True), mesh.get_group("tp"))


@pytest.mark.parametrize(
    ("dp", "tp", "code"), [(P, P, None), (V, P, None), (R, P, "SPMD111"), (P, I, "SPMD111")]
)
@pytest.mark.parametrize("flattened", [False, True])
def test_a_flattened_group_matches_its_parts(mesh, dp, tp, code, flattened):
    group = mesh._flatten().get_group() if flattened else None
    with spmd.typecheck(), refused(code):
        dist.all_reduce(x := typed(tp, dp), group=group)
        assert kinds(x) == [R, R]


@pytest.mark.parametrize("make", [torch.zeros, torch.ones, lambda n: torch.tensor([n])])
def test_counts_may_be_summed_once(mesh, make):
    with spmd.typecheck():
        count = make(1)
        dist.all_reduce(count, group=mesh.get_group("dp"))
        dist.all_reduce(count, group=mesh.get_group("tp"))
        with refused("SPMD111"):
            dist.all_reduce(count, group=mesh.get_group("tp"))


def receive_in_batch(x, source, group):
    operations = [
        dist.P2POp(dist.isend, typed(P), source, group),
        dist.P2POp(dist.irecv, x, source, group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


@pytest.mark.parametrize(
    "receive",
    [
        dist.recv,
        lambda x, source, group: dist.irecv(x, source, group).wait(),
        lambda x, source, group: group.recv([x], source, 0).wait(),
        receive_in_batch,
    ],
)
@pytest.mark.parametrize("world", [False, True])
def test_what_is_received_varies_on_the_axis_that_it_crossed(mesh, receive, world):
    group = dist.group.WORLD if world else mesh.get_group("tp")
    with spmd.typecheck(on_error="collect") as found:
        annotated, bare = typed(R, dp=R), torch.empty(4)
        for buffer in (annotated, bare):
            receive(buffer, 1, group)
        assert kinds(annotated * 2) == [R, V]
        assert kinds(bare * 2) == [V]
    assert not found.diagnostics


STARTS = {
    "all_reduce": lambda x, g: dist.all_reduce(x, group=g, async_op=True),
    "broadcast": lambda x, g: dist.broadcast(x, 0, g, async_op=True),
    "all_gather": lambda x, g: dist.all_gather_into_tensor(x, typed(V)[:2], g, async_op=True),
    "irecv": lambda x, g: dist.irecv(x, 1, g),
    "method": lambda x, g: g.allreduce([x]),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x[0].item(), lambda x: x.mul_(2)])
@pytest.mark.parametrize("early", [False, True])
def test_reading_before_wait(mesh, start, use, early):
    with spmd.typecheck(on_error="collect") as found:
        work = STARTS[start](x := typed(V), mesh.get_group("tp"))
        view = x.view(-1)[: x.shape[0]]
        if early:
            use(view)
        work.wait()
        use(view)
    assert [d.code for d in found.diagnostics] == ["SPMD210"] * early


def test_waiting_for_the_whole_device_ends_the_calls_before_it(mesh, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with spmd.typecheck(on_error="collect") as found:
        STARTS["all_reduce"](x := typed(V), mesh.get_group("tp"))
        torch.cuda.synchronize()
        STARTS["broadcast"](y := typed(V), mesh.get_group("tp"))
        x + 1
        assert not found.diagnostics
        y + 1
    assert [d.code for d in found.diagnostics] == ["SPMD210"]


def test_the_rest_of_a_bucket_may_be_read_meanwhile(mesh):
    with spmd.typecheck(on_error="collect") as found:
        head, tail = typed(P).chunk(2)
        work = dist.all_reduce(head, group=mesh.get_group("tp"), async_op=True)
        tail.mul_(2)
        work.wait()
        assert (kinds(head), kinds(tail)) == ([V, R], [V, P])
    assert not found.diagnostics


@pytest.mark.parametrize("name", ["all_gather", "all_to_all_single", "group.allgather"])
@pytest.mark.parametrize("how", ["cut", "detached", "no_grad"])
def test_cutting_a_gradient(mesh, name, how):
    with spmd.typecheck(on_error="collect") as found:
        x = typed(V, requires_grad=True) * 2
        with torch.set_grad_enabled(how != "no_grad"):
            CALLS[name][1](x.detach() if how == "detached" else x, mesh.get_group("tp"))
    assert [d.code for d in found.diagnostics] == ["SPMD209"] * (how == "cut")


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "group.allreduce"])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, torch.detach])
@pytest.mark.parametrize("before_backward", [False, True])
def test_a_collective_that_autograd_does_not_see(mesh, name, alias, before_backward):
    with spmd.typecheck(), refused("SPMD208" if before_backward else None):
        hidden = typed(V, requires_grad=True) * 2
        if before_backward:
            CALLS[name][1](alias(hidden), mesh.get_group("tp"))
        loss = spmd.assert_type((hidden * typed(V)).sum(), {"dp": P, "tp": P})
        loss.backward()
        dist.all_reduce(alias(loss), group=mesh.get_group("tp"))
        assert kinds(loss) == [P, R]


def test_a_loss_may_be_reduced_for_logging_before_backward(mesh):
    with spmd.typecheck():
        weight = typed(R, dp=R, requires_grad=True)
        loss = spmd.assert_type((weight * typed(V)).sum(), {"dp": P, "tp": P})
        dist.all_reduce(loss.detach())
        loss.backward()
        assert kinds(weight.grad) == [P, P]


def test_a_reduced_workspace_may_be_used_again(mesh):
    with spmd.typecheck():
        weight, workspace = typed(V, requires_grad=True), typed(V)
        dist.all_reduce(workspace[:4], group=mesh.get_group("tp"))
        workspace += weight
        spmd.assert_type(workspace.sum(), {"dp": P, "tp": P}).backward()
        assert kinds(weight.grad) == [V, V]


def _exchange_objects(mesh, local):
    rank, results = dist.get_rank(), [[None] * 2 for _ in range(5)]
    with spmd.set_current_mesh(mesh), spmd.typecheck(local=local, on_error="collect") as found:
        dist.all_gather_object(results[0], {"rank": rank})
        results[1][0] = rank
        dist.broadcast_object_list(results[1], src=1)
        dist.gather_object(rank, None if rank else results[2])
        dist.scatter_object_list(results[3], None if rank else ["a", "b"])
        if rank:
            dist.send_object_list([1, 2], 0)
        else:
            dist.recv_object_list(results[4], 1)
        dist.barrier()
    return results, [*map(str, found.diagnostics), *map(str, found.summary.unverified)]


@pytest.mark.parametrize("local", [True, False])
def test_object_collectives_are_left_alone(local):
    (results, found), (_, others) = run(_exchange_objects, local, mesh={"dp": 2})
    assert results == [[{"rank": 0}, {"rank": 1}], [1, None], [0, 1], ["a", None], [1, 2]]
    assert found == others == []


@pytest.mark.parametrize(
    ("placement", "gradient", "kind"),
    [
        (Shard(0), None, V),
        (Partial(), None, P),
        (Replicate(), None, I),
        (Replicate(), Partial(), R),
    ],
)
@pytest.mark.parametrize("with_grad", [False, True])
def test_to_local(mesh, placement, gradient, kind, with_grad):
    dtensor = DTensor.from_local(torch.ones(4), mesh, [Shard(0), placement], run_check=False)
    with spmd.typecheck(), torch.set_grad_enabled(with_grad):
        local = dtensor.to_local(grad_placements=gradient and [Shard(0), gradient])
        assert kinds(local * 2) == [V, kind]
        assert kinds(dtensor.full_tensor() * 2) == [I, I]


@pytest.mark.parametrize(
    ("kind", "placement", "code"),
    [(P, Partial(), None), (I, Replicate(), None), (P, Replicate(), "SPMD001")],
)
def test_from_local(mesh, kind, placement, code):
    with spmd.typecheck(), refused(code):
        weight = typed(kind, requires_grad=True)
        whole = DTensor.from_local(weight * 2, mesh["tp"], [placement]).full_tensor()
        assert kinds(whole * 2) == [I]
        spmd.assert_type(whole.sum(), {"dp": P}).backward()
        assert kinds(weight.grad) == [V, kind.backward_type()]
