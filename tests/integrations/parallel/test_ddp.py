import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, R, V
from spmd_types._runtime.mesh.fake import fake_process_group
from spmd_types.testing import fake_mesh, run
from tests.helpers import refused


class Net(nn.Module):
    def __init__(self, spare=False, reentrant=False):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.spare = nn.Linear(4, 4) if spare else None
        self.reentrant = reentrant

    def forward(self, x):
        x = self.norm(self.first(x))
        return checkpoint(self.last, x, use_reentrant=True) if self.reentrant else self.last(x)


def batch(**types):
    return spmd.assert_type(torch.randn(6, 4), {"dp": V} | types)


def kinds(tensor):
    return list(spmd.get_local_type(tensor).values())


def train(model, sync_last=True, set_to_none=True):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        for sync in (False, sync_last) if not model.static_graph else (True,):
            with contextlib.nullcontext() if sync else model.no_sync():
                model(batch()).square().mean().backward()
        if sync_last:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none)


OPTIONS = [
    {},
    {"gradient_as_bucket_view": True},
    {"find_unused_parameters": True},
    {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    {"static_graph": True},
    {"bucket_cap_mb": 1e-5},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("inside", [False, True])
def test_needs_annotations_on_inputs_alone(options, inside):
    def wrap():
        return DDP(Net(spare="find_unused_parameters" in options), **options)

    with fake_mesh(dp=4):
        model = None if inside else wrap()
        with spmd.typecheck(on_error="collect") as found:
            model = model or wrap()
            train(model, set_to_none=inside)
            model(batch()).sum().backward()
            assert kinds(model.module.first.weight.grad) == [R]
        assert not found.diagnostics


@pytest.mark.parametrize("options", OPTIONS[:3], ids=lambda options: "-".join(options))
def test_step_under_no_sync_is_caught(options):
    with fake_mesh(dp=4), spmd.typecheck(), refused("SPMD201", "first.weight"):
        train(DDP(Net(), **options), sync_last=False)


@pytest.mark.parametrize("clips", [False, True])
def test_the_advice_is_about_the_wrapper(clips):
    with fake_mesh(dp=4), spmd.typecheck(on_error="collect") as found:
        model = DDP(Net())
        with model.no_sync():
            model(batch()).sum().backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters()).step()
    assert "outside no_sync()" in found.errors[0].help


def test_gradients_of_nested_passes_are_reduced():
    with fake_mesh(dp=4), spmd.typecheck():
        model = DDP(Net(reentrant=True))
        train(model)
        model(batch()).sum().backward()
        assert kinds(model.module.last.weight.grad) == [R]


def test_an_unused_parameter_keeps_the_reducer_waiting():
    with fake_mesh(dp=4), spmd.typecheck():
        model = DDP(Net(spare=True))
        model(batch()).sum().backward()
        with refused("SPMD201"):
            torch.optim.SGD(model.parameters()).step()


def test_calling_the_inner_module_reduces_nothing():
    with fake_mesh(dp=4), spmd.typecheck():
        model = DDP(Net())
        train(model)
        model.module(batch()).sum().backward()
        with refused("SPMD201"):
            torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("how", ["never", "after backward", "in a hook"])
def test_other_axes_stay_partial(mesh, how, view):
    def reduce(parameter):
        dist.all_reduce(parameter.grad, group=mesh.get_group("tp"))

    module = spmd.annotate(nn.Linear(4, 4), {"*": {"tp": R}})
    model = DDP(module, process_group=mesh.get_group("dp"), gradient_as_bucket_view=view)
    optimizer = torch.optim.SGD(model.parameters())
    for parameter in model.parameters() if how == "in a hook" else ():
        parameter.register_post_accumulate_grad_hook(reduce)
    with spmd.typecheck(), refused("SPMD201" if how == "never" else None, "over `tp`"):
        for _ in range(3):
            spmd.all_reduce(model(batch(tp=V)).sum(), "tp", src=V, dst=I).backward()
            for parameter in model.parameters() if how == "after backward" else ():
                reduce(parameter)
            assert kinds(module.weight.grad) == [R, spmd.P if how == "never" else R]
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def test_a_loss_for_each_rank_is_refused_on_other_axes(mesh):
    module = spmd.annotate(nn.Linear(4, 4), {"*": {"tp": R}})
    with spmd.typecheck(), refused("SPMD202", "`tp`"):
        DDP(module, process_group=mesh.get_group("dp"))(batch(tp=V)).sum().backward()


def test_a_group_that_spans_a_sharded_axis_is_refused(mesh):
    module = spmd.annotate(nn.Linear(4, 4), {"*": {"tp": spmd.S(0)}})
    with spmd.typecheck(), refused("SPMD107", "same on all ranks of `tp`"):
        DDP(module)(batch(tp=R))


def test_forward_and_backward_in_different_blocks():
    with fake_mesh(dp=4):
        model = DDP(Net())
        with spmd.typecheck():
            loss = model(batch()).sum()
        with spmd.typecheck():
            loss.backward()
            assert kinds(model.module.last.weight.grad) == [R]


def test_delayed_all_reduce():
    with fake_mesh(dp=4), spmd.typecheck(on_error="collect") as found:
        module = Net()
        delayed = list(module.first.named_parameters("first"))
        model = DDP(
            module, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=delayed[0][1]
        )
        for _ in range(2):
            model(batch()).sum().backward()
            assert kinds(module.first.weight.grad) == [R]
            torch.optim.SGD(module.parameters()).step()
            module.zero_grad()
    assert not found.diagnostics


def test_summing_again_is_refused():
    with fake_mesh(dp=4), spmd.typecheck(), refused("SPMD111"):
        model = DDP(Net())
        model(batch()).sum().backward()
        dist.all_reduce(model.module.last.weight.grad)


def test_buffers_are_equal_once_broadcast():
    seen = []
    with fake_mesh(dp=4), spmd.typecheck():
        model = DDP(Net())
        model.module.norm.register_forward_pre_hook(lambda m, _: seen.extend(kinds(m.running_mean)))
        for sync in (True, False, True):
            with contextlib.nullcontext() if sync else model.no_sync():
                model(batch()).sum().backward()
    assert seen == [R, R, V]


@pytest.mark.parametrize("sync", [True, False])
def test_without_a_current_mesh(sync):
    with fake_process_group(0, 2), spmd.typecheck(), refused(None if sync else "SPMD201"):
        model = DDP(Net())
        with contextlib.nullcontext() if sync else model.no_sync():
            model(spmd.assert_type(torch.randn(6, 4), {dist.group.WORLD: V})).sum().backward()
        torch.optim.SGD(model.parameters()).step()


def test_parameters_that_ddp_ignores_keep_their_types():
    with fake_mesh(dp=4), spmd.typecheck():
        module = spmd.annotate(Net(), {"last.weight": {"dp": V}, "last.bias": {"dp": R}})
        DDP._set_params_and_buffers_to_ignore_for_model(module, ["last.weight", "last.bias"])
        model = DDP(module)
        model(batch()).sum().backward()
        with refused("SPMD201", "last.bias"):
            torch.optim.SGD(module.parameters()).step()


@pytest.mark.parametrize(("kind", "code"), [(R, None), (I, "SPMD102")])
def test_sync_batch_norm(monkeypatch, kind, code):
    # Its kernels need a GPU.
    monkeypatch.setattr(SyncBatchNorm, "forward", staticmethod(lambda ctx, x, w, *_: x * w))
    with fake_mesh(dp=4), spmd.typecheck(), refused(code):
        weight = spmd.assert_type(nn.Parameter(torch.ones(4)), {"dp": kind})
        statistics = torch.zeros(4), torch.ones(4)
        output = SyncBatchNorm.apply(batch(), weight, None, *statistics, 0.1, 0.1, None, 4)
        assert kinds(output) == [V]


def _register(model, hook):
    if hook == "power_sgd":
        state = power_sgd.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        model.register_comm_hook(state, power_sgd.powerSGD_hook)
    elif hook == "builtin":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    elif hook == "noop_hook":
        model.register_comm_hook(None, debugging_hooks.noop_hook)
    elif hook:
        model.register_comm_hook(None, getattr(default_hooks, hook))


def _train_twins(mesh, hook, options):
    module, weights = Net(spare="find_unused_parameters" in options), []
    with spmd.set_current_mesh(mesh):
        for checking in (contextlib.nullcontext(), spmd.typecheck(on_error="collect")):
            model = DDP(copy.deepcopy(module), **options)
            _register(model, hook)
            torch.manual_seed(dist.get_rank())
            with checking as found:
                train(model)
            weights.append(model.module.last.weight.detach())
    return {d.code for d in found.diagnostics}, torch.equal(*weights)


@pytest.mark.parametrize(
    ("hook", "options"),
    [(None, options) for options in OPTIONS[:5]]
    + [("builtin", {})]
    + [
        (hook, options)
        for hook in ("allreduce_hook", "fp16_compress_hook", "power_sgd", "noop_hook")
        for options in OPTIONS[:2]
    ],
)
def test_on_real_ranks(hook, options):
    for codes, unchanged in run(_train_twins, hook, options, mesh={"dp": 2}):
        assert codes == ({"SPMD201"} if hook == "noop_hook" else set())
        assert unchanged


def test_parameters_have_their_type_from_the_wrap_and_may_still_be_declared():
    with fake_mesh(dp=2), spmd.typecheck():
        model = DDP(Net())
        copies = [each.detach().clone() for each in (*model.parameters(), *model.buffers())]
        assert all(kinds(each) == [R] for each in copies)
        spmd.assert_type(model.module.last.bias, {"dp": V})
        with refused("SPMD107"):
            model(batch())
