"""A draw uses the generator of its device, so inference follows seeds that are set apart."""

import re

import pytest

START = """
    from torch.utils.checkpoint import checkpoint
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
"""
SEEDS = {
    "cuda": "torch.manual_seed(0); torch.cuda.manual_seed(1 + rank)",
    "cpu": "torch.manual_seed(1 + rank); torch.cuda.manual_seed(0)",
}
DRAWS = """
    def by_default():
        with torch.device("cuda"):
            return nn.Linear(4, 4).weight

    def after(move):
        return nn.init.normal_(move(nn.Linear(4, 4)).weight)

    def forked():
        state = torch.cuda.get_rng_state()
        with torch.random.fork_rng():
            torch.manual_seed(3)
        assert torch.equal(state, torch.cuda.get_rng_state())
        return torch.randn(4, 4, device=device)

    def tracked():
        old = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(torch.Generator(device).manual_seed(5).get_state())
        drawn = torch.randn(4, 4, device=device)
        torch.cuda.set_rng_state(old)
        return drawn

    source = torch.ones(4, 4)
    there = source.to(device)
    assert (torch.arange(9.0).cuda()[7].item(), source.cuda() is source) == (7, False)
    assert not torch.randn(9).cuda().isnan().any().cpu()
    drawn = {
        "cuda_factory": torch.randn(4, 4, device="cuda"),
        "cuda_default": by_default(),
        "cuda_moved": torch.rand_like(there[:]),
        "cuda_result": torch.rand_like(there @ there + 1),
        "cuda_beside": torch.randn(4, 4, device=there.device),
        "cuda_new": there.new_empty(4, 4).normal_(),
        "cuda_module": after(nn.Module.cuda),
        "cuda_forked": forked(),
        "cpu_factory": torch.randn(4, 4).cuda(),
        "cpu_module": nn.Linear(4, 4).to(device).weight,
        "cpu_source": nn.init.normal_(source),
        "cpu_back": nn.init.normal_(there.cpu()),
        "cpu_named": torch.rand_like(there, device="cpu"),
        "equal_tracked": tracked(),
    }
    weights = nn.ParameterDict({name: x.detach().clone().cuda() for name, x in drawn.items()})
    optimizer = torch.optim.SGD(weights.parameters())
    x = torch.randn(2, 4, generator=torch.Generator().manual_seed(rank)).cuda()
    sum((x @ each).square().mean() for each in weights.values()).backward()
    for each in weights.values():
        dist.all_reduce(each.grad, dist.ReduceOp.AVG)
    optimizer.step()
"""
DROPOUT = """
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)).to(device)
    model = nn.parallel.DistributedDataParallel(net, device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters())
    x = torch.randn(2, 4, generator=torch.Generator().manual_seed(rank)).cuda()
    for _ in range(2):
        loss = checkpoint(F.dropout, model(x), use_reentrant=False).square().mean()
        state = torch.cuda.get_rng_state()
        loss.backward()
        assert torch.equal(state, torch.cuda.get_rng_state())
        optimizer.step()
        optimizer.zero_grad()
"""


def with_standing(ran, standing):
    return {x["name"] for x in ran.summary["trained_parameters"] if x["standing"] == standing}


@pytest.mark.parametrize("differs", SEEDS)
def test_weights_differ_where_the_seeds_of_their_device_do(check, differs):
    ran = check(START, SEEDS[differs], DRAWS, world_size=2)
    names = set(re.findall(r'"(\w+)": ', DRAWS))
    unequal = {name for name in names if name.startswith(differs)}
    assert ran.codes == ["SPMD613"], ran.err
    assert with_standing(ran, "wrong") == unequal
    assert with_standing(ran, "verified") == names - unequal


@pytest.mark.parametrize(("differs", "hints"), [("cuda", []), ("cpu", ["SPMD617"])])
def test_dropout_on_the_gpu_goes_by_cudas_seed(check, differs, hints):
    ran = check(START, SEEDS[differs], DROPOUT, world_size=2)
    assert (ran.status, ran.codes) == (0, hints), ran.err
    assert len(with_standing(ran, "verified")) == 4


def test_a_draw_whose_device_is_not_known_settles_nothing(check):
    draw = """
    torch.randn(2, device=torch.ones(2).cuda().device.type)
    """
    ran = check(START, SEEDS["cuda"], draw, DRAWS, world_size=2)
    assert ran.codes == ["SPMD701"] and not with_standing(ran, "verified")
    assert "it is not known which of them draws at train.py" in ran.out
    assert 'named by a computed "cpu"' in ran.diagnostics[0]["notes"][0]


def test_every_expert_gets_tokens_from_a_placeholder_router(check):
    script = """
    choice = torch.randn(12, 4, device=device).argmax(-1)
    assert torch.bincount(choice, minlength=4).tolist() == [3, 3, 3, 3]
    """
    ran = check(START, script, options=("--ranks", 0))
    assert not ran.summary["failed"], ran.err
