"""Which ranks are replayed, and whether their collectives would match."""

import pytest

MESH = """
    mesh = init_device_mesh("cuda", (dist_size := int(os.environ["WORLD_SIZE"]) // 2, 2),
                            mesh_dim_names=("dp", "tp"))
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    x = spmd.assert_type(torch.randn(4, 8, device="cuda"), V).relu()
"""


def ranks_of(ran):
    return ran.summary["runs"][0]["ranks"]


def test_one_rank_is_enough_if_nothing_depends_on_it(check):
    assert ranks_of(check(MESH, "dist.all_reduce(x, group=tp)").assert_clean()) == [0]


@pytest.mark.parametrize("read", ['os.getenv("RANK")', "tp.rank()", 'mesh.get_local_rank("dp")'])
def test_a_rank_along_each_axis_once_the_rank_is_read(check, read):
    assert ranks_of(check(MESH, read, world_size=64).assert_clean()) == [0, 1, 62]


def test_a_collective_that_only_one_rank_reaches(cli, write):
    lines = write(MESH, "if dist.get_rank() == 0:\n    dist.all_reduce(x, group=dp)\n")
    ran = cli("--format", "json", "--world-size", 8, "train.py")
    (found,) = ran.diagnostics
    assert (ran.status, found["code"], found["axis"]) == (1, "SPMD603", "dp")
    assert found["line"] == len(lines) and "rank 6 would not come" in found["message"]


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(torch.ones(2 + rank), group=tp)",
        "dist.broadcast(x, src=rank, group=tp)",
        "spmd.all_gather(x[: 2 + rank], tp, src=S(0), dst=R)",
        "dist.all_gather_object([0, 0], 1, group=tp) if rank else dist.barrier(tp)",
        "dist.recv(torch.empty(3), 0) if rank else dist.send(x, 1)",
    ],
)
def test_calls_that_differ(check, call):
    ran = check(MESH, "rank = dist.get_rank()\n", call, world_size=2)
    assert (ran.status, ran.codes) == (1, ["SPMD602"])
    assert [note.split(":")[0] for note in ran.diagnostics[0]["notes"]] == ["rank 0", "rank 1"]


def test_a_type_error_on_one_rank_names_it(check):
    script = "if dist.get_rank() == 2: spmd.assert_type(x, R)"
    ran = check(MESH, script, options=["--ranks", "1-2"])
    assert ran.codes == ["SPMD001"] and "on rank 2" in ran.diagnostics[0]["notes"]


def test_ranks_act_alike_on_what_they_share(check):
    script = """
        rank = dist.get_rank()
        settings = [{"width": 5} if rank == 0 else None]
        dist.broadcast_object_list(settings)
        length = torch.tensor([7 if rank == 0 else 0], device="cuda")
        dist.broadcast(length, 0)
        longest = torch.tensor(3 + rank)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        count = torch.ones(())
        dist.all_reduce(count)
        assert (settings[0]["width"], length.item(), count.item()) == (5, 7, 4)
        dist.all_reduce(torch.ones(settings[0]["width"], int(length), int(longest)))
    """
    assert check(MESH, script).assert_clean().summary["runs"][0]["collectives_matched"] == 5


def test_a_sender_that_is_needed_is_replayed_first(check):
    script = """
        names = ["last" if dist.get_rank() == 3 else None]
        dist.broadcast_object_list(names, src=3)
        names[0].upper()
    """
    assert ranks_of(check(MESH, script, options=["--ranks", 1]).assert_clean()) == [1, 3]


def test_a_difference_that_follows_a_guess_is_no_alarm(check):
    script = """
        length = torch.tensor([5 if dist.get_rank() == 1 else 1])
        dist.broadcast(length, 1)
        dist.all_reduce(torch.ones(int(length)))
    """
    ran = check(MESH, script, world_size=2).assert_clean()
    assert any("collectives differ" in each["reason"] for each in ran.summary["unverified"])


def test_a_buffer_that_the_backend_would_refuse(check):
    ran = check(MESH, "dist.all_gather_into_tensor(torch.empty(4, 8), x, group=tp)")
    assert ran.status == 2 and "is not 2 of shape [4, 8]" in ran.err


def test_pipeline_stages(check):
    script = """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("pp", "dp"))
        index, layer = mesh.get_local_rank("pp"), nn.Linear(8, 8).cuda()
        with spmd.set_current_mesh(mesh["dp"]):
            spmd.assert_type(list(layer.parameters()), R)
            stage = PipelineStage(layer, index, 2, torch.device("cuda"), group=mesh.get_group("pp"))
            loss = lambda y, target: spmd.assert_type(F.mse_loss(y, target), P)
            schedule = Schedule1F1B(stage, 2, loss_fn=loss)
            optimizer = torch.optim.SGD(layer.parameters())
            while True:
                data = spmd.assert_type(torch.randn(4, 8, device="cuda"), V)
                schedule.step(target=data) if index else schedule.step(data)
                for parameter in layer.parameters():
                    dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))
                optimizer.step()
                optimizer.zero_grad()
    """
    assert {0, 1, 2} <= set(ranks_of(check(script).assert_clean()))
