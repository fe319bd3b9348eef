import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import debug
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types.testing import fake_mesh, run
from tests.helpers import refused

TORCH_READS_TYPES = hasattr(FSDPParam, "_restore_spmd_types")


class Block(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.norm, self.linear, self.recompute = nn.LayerNorm(4), nn.Linear(4, 4), recompute
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        x = self.norm(x) + self.shift.to(x.dtype)
        return x + (
            checkpoint(self.linear, x, use_reentrant=False) if self.recompute else self.linear(x)
        )


def sharded(mesh, types=None, recompute=False, **options):
    model = nn.Sequential(Block(recompute), Block(recompute), nn.LayerNorm(4))
    if types:
        spmd.annotate(model, types)
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def batch(mesh):
    return spmd.assert_type(torch.randn(6, 4), dict.fromkeys(mesh.mesh_dim_names, V))


def kinds(tensor):
    return list(spmd.get_local_type(tensor).values())


def train(model, mesh, switch="set_requires_gradient_sync", sync_last=True):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(2):
        for sync in (False, sync_last):
            getattr(model, switch)(sync)
            model(batch(mesh)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=bool(step))


MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("sizes", "inside", "options"),
    [
        ({"dp": 2}, False, {}),
        ({"dp": 2}, True, {}),
        ({"dp": 2}, False, {"recompute": True}),
        ({"dp": 2}, True, {"reshard_after_forward": False}),
        ({"dp": 2}, True, {"mp_policy": MIXED}),
        ({"replicas": 2, "shards": 2}, False, {}),
    ],
)
def test_needs_annotations_on_inputs_alone(sizes, inside, options):
    with fake_mesh(**sizes) as mesh:
        model = None if inside else sharded(mesh, **options)
        with spmd.typecheck(on_error="collect") as found:
            train(model or sharded(mesh, **options), mesh)
    assert not found.diagnostics
    assert not found.summary.unverified


@pytest.mark.parametrize(
    ("switch", "axis"),
    [
        ("set_requires_gradient_sync", r"\(replicas, shards\)"),
        ("set_requires_all_reduce", "replicas"),
    ],
)
@pytest.mark.parametrize("sync_last", [True, False])
def test_a_step_before_the_reduction_is_caught(switch, axis, sync_last):
    with fake_mesh(replicas=2, shards=2) as mesh, spmd.typecheck():
        model = sharded(mesh)
        with refused(None if sync_last else "SPMD201", f"0.norm.weight.* over `{axis}`"):
            train(model, mesh, switch, sync_last)


def test_parameters_can_be_read_after_unshard():
    with fake_mesh(dp=2) as mesh, spmd.typecheck():
        model = sharded(mesh)
        model.unshard()
        assert kinds(model[2].weight * 2) == [R]


@pytest.mark.filterwarnings("ignore")
def test_meta_initialisation_and_state_dicts():
    with fake_mesh(dp=2) as mesh, spmd.typecheck(on_error="collect") as found:
        with torch.device("meta"):
            model = nn.Sequential(Block(), Block())
        fully_shard([model[0], model[1]], mesh=mesh)
        fully_shard(model, mesh=mesh).to_empty(device="cpu")
        for block in model:
            block.linear.reset_parameters()
            block.norm.reset_parameters()
            block.shift.fill_(1)
        train(model, mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        weights, state = get_state_dict(model, optimizer)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        train(model, mesh)
        with torch.no_grad():
            assert kinds(model(batch(mesh))) == [V]
    assert not found.diagnostics


def sequence_parallel_backward(model, mesh):
    spmd.all_reduce(model(batch(mesh)).sum(), "tp", src=V, dst=I).backward()


@pytest.mark.skipif(TORCH_READS_TYPES, reason="FSDP sums these gradients itself")
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("how", ["never", "to_local", "no_grad", "clipped first"])
def test_other_axes_stay_partial(mesh, how, inside):
    model = None if inside else sharded(mesh["dp"], {"*": {"tp": R}})
    code = None if how in ("to_local", "no_grad") else "SPMD201"
    with spmd.typecheck(), refused(code, "0.norm.weight.* over `tp`"):
        model = model or sharded(mesh["dp"], {"*": {"tp": R}})
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            sequence_parallel_backward(model, mesh)
            if how == "clipped first":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with torch.set_grad_enabled(how != "no_grad"):
                for parameter in model.parameters() if how != "never" else ():
                    assert kinds(parameter.grad.to_local()) == [V, P]
                    dist.all_reduce(parameter.grad.to_local(), group=mesh.get_group("tp"))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@pytest.mark.skipif(TORCH_READS_TYPES, reason="FSDP sums these gradients itself")
def test_a_handwritten_update_of_the_shards_is_checked(mesh):
    model = sharded(mesh["dp"], {"*": {"tp": R}})
    with spmd.typecheck():
        sequence_parallel_backward(model, mesh)
        weight = model[2].weight
        with torch.no_grad(), refused("SPMD201"):
            weight.to_local().sub_(weight.grad.to_local().sign())


@pytest.mark.skipif(not TORCH_READS_TYPES, reason="FSDP reads types from torch 2.14 on")
@pytest.mark.parametrize("again", [False, True])
def test_torch_sums_the_other_axes_itself(mesh, again):
    debug._clear_sharding_prop_cache()  # It would hand back an equal mesh from another test.

    def reduce(grad):
        return spmd.all_reduce(grad, "tp", dst=R)

    model = sharded(mesh, {"*": {"tp": R}}, dp_mesh_dims=fsdp.DataParallelMeshDims(shard="dp"))
    if again:
        model[2].register_forward_pre_hook(lambda m, _: m.weight.register_hook(reduce) and None)
    with spmd.typecheck(), refused("SPMD111" if again else None):
        sequence_parallel_backward(model, mesh)
        torch.optim.SGD(model.parameters()).step()
        assert kinds(model[2].weight.grad.to_local()) == [V, I]


def test_with_dtensor_parallelism(mesh):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    with spmd.typecheck(on_error="collect") as found:
        model(spmd.assert_type(torch.randn(6, 4), {"dp": V, "tp": I})).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    assert not found.diagnostics


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        hidden = self.up(spmd.convert(x, "tp", src=I, dst=R)).relu()
        return spmd.all_reduce(self.down(hidden), "tp", src=P, dst=I)


def _train_twins(mesh, local):
    options = {"mesh": mesh["dp"]}
    if TORCH_READS_TYPES:
        options = {"mesh": mesh, "dp_mesh_dims": fsdp.DataParallelMeshDims(shard="dp")}
    weights = []
    with spmd.set_current_mesh(mesh, local_axes=("dp",)):
        for checking in (contextlib.nullcontext(), spmd.typecheck(local=local)):
            torch.manual_seed(mesh.get_local_rank("tp"))
            model = spmd.annotate(Mlp(), {"up.*": {"tp": S(0)}, "down.*": {"tp": S(1)}})
            optimizer = torch.optim.AdamW(fully_shard(model, **options).parameters())
            torch.manual_seed(mesh.get_local_rank("dp"))
            with checking:
                for _ in range(2):
                    x = spmd.assert_type(torch.randn(6, 4), {"dp": V, "tp": I})
                    model(x).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            weights.append(model.up.weight.to_local())
    return torch.equal(*weights)


@pytest.mark.parametrize("local", [True, False])
def test_on_real_ranks(local):
    assert all(run(_train_twins, local, mesh={"dp": 2, "tp": 2}))
