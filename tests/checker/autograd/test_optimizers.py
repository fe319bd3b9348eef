import copy
import inspect
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler, swa_utils

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types._checker.ops import check
from tests.helpers import refused


class Model(nn.Module):
    """A tensor-parallel MLP after a layer that is the same on all ranks."""

    def __init__(self):
        super().__init__()
        self.mix, self.up, self.down = (nn.Linear(4, 4, bias=False) for _ in range(3))
        types = {"mix.*": {"tp": I}, "up.*": {"tp": S(0)}, "down.*": {"tp": S(1)}}
        spmd.annotate(self, {"*": {"dp": R}} | types)

    def forward(self, x):
        hidden = self.up(spmd.convert(self.mix(x).float(), "tp", src=I, dst=R)).relu()
        return spmd.all_reduce(self.down(hidden).float(), "tp", src=P, dst=I)


def loss_of(model):
    x = spmd.assert_type(torch.randn(6, 4), {"dp": S(0), "tp": I})
    return spmd.assert_type(model(x).square().sum(), {"dp": P})


def reduce(mesh, model, op=dist.ReduceOp.SUM):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, op, mesh.get_group("dp"))


def kinds(tensor):
    return list(spmd.get_local_type(tensor).values())


@pytest.fixture(params=["local", "global"])
def checked(request, mesh):
    with spmd.typecheck(local=request.param == "local"):
        yield


def every_optimizer():
    extras = {
        "SGD": {"momentum": 0.9, "nesterov": True},
        "RMSprop": {"momentum": 0.9, "centered": True},
        "Adam": {"amsgrad": True, "maximize": True},
        "AdamW": {"lr": torch.tensor(0.1)},
        "Adagrad": {"initial_accumulator_value": 0.1},
    }
    for name, cls in vars(optim).items():
        if isinstance(cls, type) and name not in ("Optimizer", "LBFGS", "SparseAdam"):
            accepted = inspect.signature(cls).parameters
            decay = {"weight_decay": 0.1} if "weight_decay" in accepted else {}
            for form in ("single", *(form for form in ("foreach", "fused") if form in accepted)):
                options = decay | ({} if form == "single" else {form: True})
                yield pytest.param(cls, options, id=f"{name}-{form}")
                if name in extras and (name, form) != ("AdamW", "foreach"):
                    yield pytest.param(cls, options | extras[name], id=f"{name}-{form}-more")


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("cls", "options"), list(every_optimizer()))
def test_every_optimizer(mesh, checked, cls, options):
    model = Model()
    # These two mix the rows and columns of a matrix, and so need all of it.
    needs_whole = cls.__name__ in ("Muon", "Adafactor")
    optimizer = cls(model.mix.parameters() if needs_whole else model.parameters(), **options)
    for restore in (None, copy.deepcopy, reloaded, None):
        loss_of(model).backward()
        reduce(mesh, model)
        optimizer.step()
        model.zero_grad(set_to_none=restore is None)
        if restore:
            optimizer.load_state_dict(restore(optimizer.state_dict()))
            model.load_state_dict(restore(model.state_dict()))
    assert [kinds(p) for p in model.parameters()] == [[R, I], [R, V], [R, V]]
    loss_of(model).backward()
    with refused("SPMD201", "`mix.weight`.* over `dp`"):
        optimizer.step()


@pytest.mark.parametrize("fault", [None, "varies", "is a parameter's"])
def test_a_fused_step_that_repeats_itself(mesh, checked, fault, monkeypatch):
    def step():
        loss_of(model).backward()
        reduce(mesh, model)
        planned.clear()
        optimizer.step()
        model.zero_grad()

    model, planned, plan = Model(), [], check.Writes
    optimizer = optim.AdamW(model.up.parameters(), fused=True)
    monkeypatch.setattr(check, "Writes", lambda call: planned.append(call.func) or plan(call))
    for _ in range(3):
        step()
    assert not planned
    average = optimizer.state[model.up.weight]["exp_avg"]
    if fault == "varies":
        spmd.mutate_type(average, "dp", src=R, dst=V)
    elif fault:
        spmd.mutate_type(nn.Parameter(average), "tp", src=V, dst=R)
    with refused(fault and "SPMD107"):
        step()


@pytest.mark.parametrize("foreach", [False, True])
def test_state_from_before_the_block(mesh, foreach):
    model = Model()
    optimizer = optim.Adam(model.parameters(), foreach=foreach)
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    for local in (False, True):
        with spmd.typecheck(local=local, on_error="collect") as found:
            loss_of(model).backward()
            reduce(mesh, model)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert not found.diagnostics


@pytest.mark.parametrize("cls", [optim.LBFGS, optim.SGD, optim.Adam])
@pytest.mark.parametrize("reduces", [True, False])
def test_closures(mesh, checked, cls, reduces):
    def closure():
        model.zero_grad()
        loss = spmd.all_reduce(loss_of(model), "dp", src=P, dst=I)
        loss.backward()
        if reduces:
            reduce(mesh, model)
        return loss

    model = Model()
    optimizer = cls(model.mix.parameters(), lr=0.1)
    with refused(None if reduces else "SPMD201"):
        optimizer.step(closure)
        optimizer.step(closure)


@pytest.mark.parametrize("cls", [optim.SparseAdam, optim.Adagrad, optim.SGD])
@pytest.mark.parametrize("kind", [I, R])
def test_sparse_gradients(mesh, checked, cls, kind):
    table = spmd.annotate(nn.Embedding(4, 4, sparse=True), {"*": {"dp": I, "tp": kind}})
    optimizer = cls(table.parameters())
    with refused(None if kind is I else "SPMD201"):
        for _ in range(2):
            loss = table(torch.tensor([1, 2])).sum()
            (loss if kind is I else spmd.convert(loss, "tp", src=R, dst=P)).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5**step),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
        lambda o: swa_utils.SWALR(o, 0.01),
    ],
)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_schedulers(mesh, make, tensor_lr):
    model = Model()
    optimizer = optim.AdamW(model.parameters(), lr=torch.tensor(0.1) if tensor_lr else 0.1)
    scheduler = make(optimizer)
    with spmd.typecheck(local=False, on_error="collect") as found:
        for _ in range(2):
            loss = spmd.all_reduce(loss_of(model), "dp", src=P, dst=I)
            loss.backward()
            reduce(mesh, model)
            optimizer.step()
            optimizer.zero_grad()
            on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
            scheduler.step(*[loss.detach()] * on_plateau)
            scheduler.load_state_dict(scheduler.state_dict())
    assert not found.diagnostics


CLIPS = {
    "norm": lambda ps: nn.utils.clip_grad_norm_(ps, 1.0, foreach=False),
    "norm foreach": lambda ps: nn.utils.clip_grad_norm_(ps, 1.0, foreach=True),
    "max": lambda ps: nn.utils.clip_grad_norm_(ps, 1.0, "inf", error_if_nonfinite=True),
    "value": lambda ps: nn.utils.clip_grad_value_(ps, 1.0, foreach=False),
    "value foreach": lambda ps: nn.utils.clip_grad_value_(ps, 1.0, foreach=True),
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("reduces", [True, False])
def test_clipping_comes_after_the_reduction(mesh, checked, clip, reduces):
    model = Model()
    loss_of(model).backward()
    if reduces:
        reduce(mesh, model)
    with refused(None if reduces else "SPMD201"):
        CLIPS[clip](list((model if "value" in clip else model.mix).parameters()))
        optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("foreach", [False, True])
def test_a_norm_of_one_ranks_shards_is_caught(mesh, checked, foreach):
    model = Model()
    loss_of(model).backward()
    reduce(mesh, model)
    with pytest.raises(spmd.SpmdTypeError, match="`tp`"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
        optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("foreach", [False, True])
def test_a_norm_summed_over_the_shards(mesh, checked, foreach):
    model = Model()
    loss_of(model).backward()
    reduce(mesh, model)
    squares = sum(m.weight.grad.square().sum() for m in (model.up, model.down))
    dist.all_reduce(squares, group=mesh.get_group("tp"))
    norm = (squares + model.mix.weight.grad.square().sum()).sqrt()
    nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm, foreach)
    optim.SGD(model.parameters()).step()
    assert kinds(model.mix.weight.grad) == [R, I]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("order", ["reduce step", "reduce unscale step", "step", "unscale step"])
def test_grad_scaler_and_autocast(mesh, checked, fused, order):
    model, scaler = Model(), torch.amp.GradScaler("cpu", init_scale=2.0)
    optimizer = optim.Adam(model.mix.parameters(), fused=fused)
    actions = {
        "reduce": lambda: reduce(mesh, model),
        "unscale": lambda: scaler.unscale_(optimizer),
        "step": lambda: scaler.step(optimizer),
    }
    with refused(None if "reduce" in order else "SPMD201"):
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model)
            scaler.scale(loss).backward()
            for action in order.split():
                actions[action]()
            scaler.update()
            scaler.load_state_dict(scaler.state_dict())
            model.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("agrees", [False, True])
def test_grad_scaler_with_sharded_gradients(mesh, checked, fused, agrees):
    """A rank that alone finds an overflow would skip the step, and halve only its own scale."""

    class Scaler(torch.amp.GradScaler):
        def _unscale_grads_(self, *args):
            flags = super()._unscale_grads_(*args)
            for flag in flags.values() if agrees else ():
                dist.all_reduce(flag, dist.ReduceOp.MAX, mesh.get_group("tp"))
            return flags

    model, scaler = Model(), Scaler("cpu", init_scale=2.0)
    optimizer = optim.Adam(model.parameters(), fused=fused)
    with spmd.typecheck(on_error="collect") as found:
        for _ in range(2):
            scaler.scale(loss_of(model)).backward()
            reduce(mesh, model)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    assert {d.axis for d in found.diagnostics} == (set() if agrees else {"tp"}), str(found)


@pytest.mark.parametrize(
    ("after_first", "after_last", "code"),
    [
        (None, "SUM", None),
        ("AVG", "AVG", None),
        ("SUM", "SUM", "SPMD206"),
        ("SUM", None, "SPMD206"),
        (None, None, "SPMD201"),
    ],
)
def test_accumulation(mesh, checked, after_first, after_last, code):
    model = Model()
    with refused(code):
        for op in (after_first, after_last):
            (loss_of(model) / 2).backward()
            if op:
                reduce(mesh, model, getattr(dist.ReduceOp, op))
        optim.SGD(model.parameters()).step()


def by_hand(model):
    shadow = [p.detach().clone() for p in model.parameters()]

    def update(model):
        with torch.no_grad():
            torch._foreach_lerp_(shadow, list(model.parameters()), 0.1)
            for average, parameter in zip(shadow, model.parameters(), strict=True):
                parameter.copy_(average.mul_(0.9).add_(parameter, alpha=0.1))

    return model, update


def averaged(**options):
    def make(model):
        average = swa_utils.AveragedModel(model, **options)
        return average, average.update_parameters

    return make


@pytest.mark.parametrize(
    "make",
    [
        by_hand,
        averaged(),
        averaged(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True),
        averaged(multi_avg_fn=swa_utils.get_swa_multi_avg_fn()),
        averaged(avg_fn=lambda average, new, count: average + (new - average) / (count + 1)),
    ],
)
@pytest.mark.parametrize(("local", "inside"), [(True, False), (False, True)])
def test_moving_averages(mesh, make, local, inside):
    model = Model()
    made = None if inside else make(model)
    # A copy that is made with checking off has no types.
    with spmd.typecheck("strict" if inside else "permissive", local, on_error="collect") as found:
        average, update = made or make(model)
        for _ in range(3):
            update(model)
        if inside:
            assert kinds(loss_of(average)) == [P, I]
    assert not found.diagnostics


def flatten_helpers(grads, reduce_flat):
    flat = _flatten_dense_tensors(grads)
    reduce_flat(flat)
    for grad, part in zip(grads, _unflatten_dense_tensors(flat, grads), strict=True):
        grad.copy_(part)


def cat_and_split(grads, reduce_flat):
    flat = torch.cat([grad.flatten() for grad in grads])
    reduce_flat(flat.div_(2))
    for grad, part in zip(grads, flat.split(16), strict=True):
        grad.copy_(part.view_as(grad))


def staging_buffer(grads, reduce_flat):
    flat = torch.empty(48)
    views = [flat[at : at + 16].view(4, 4) for at in range(0, 48, 16)]
    torch._foreach_copy_(views, grads)
    reduce_flat(flat)
    torch._foreach_copy_(grads, views)


@pytest.mark.parametrize("pack", [flatten_helpers, cat_and_split, staging_buffer])
@pytest.mark.parametrize("length", [48, 32])
def test_flat_buckets(mesh, checked, pack, length):
    model = Model()
    optimizer = optim.Adam(model.parameters())
    with refused(None if length == 48 else "SPMD201", "down.weight"):
        for _ in range(2):
            loss_of(model).backward()
            grads = [parameter.grad for parameter in model.parameters()]
            pack(grads, lambda flat: dist.all_reduce(flat[:length], group=mesh.get_group("dp")))
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("cuts", [(0, 48), (0, 20, 48), (0, 20, 40)])
def test_gradients_that_are_views_of_a_bucket(mesh, checked, cuts):
    model, flat = Model(), torch.zeros(48)
    optimizer = optim.Adam(model.parameters(), foreach=True)
    for parameter, part in zip(model.parameters(), flat.split(16), strict=True):
        parameter.grad = part.view_as(parameter)
    with refused(None if cuts[-1] == 48 else "SPMD201", "down.weight"):
        for _ in range(2):
            loss_of(model).backward()
            loss_of(model).backward()
            for start, stop in itertools.pairwise(cuts):
                dist.all_reduce(flat[start:stop], group=mesh.get_group("dp"))
            flat.div_(2)
            optimizer.step()
            flat.zero_()


@pytest.mark.parametrize("fault", [None, "not reduced", "not gathered"])
def test_state_sharded_by_hand(mesh, checked, fault):
    model, group = Model(), mesh.get_group("dp")
    weight = model.mix.weight
    master = spmd.assert_type(weight.detach()[:2].clone(), {})
    master = nn.Parameter(spmd.mutate_type(master, "dp", src=R, dst=V))
    spmd.assert_type(master, {"dp": S(0)})
    optimizer = optim.Adam([master])
    with refused({None: None, "not reduced": "SPMD201", "not gathered": "SPMD107"}[fault]):
        for _ in range(2):
            loss_of(model).backward()
            master.grad = torch.empty_like(master)
            if fault == "not reduced":
                master.grad.copy_(weight.grad[:2])
            else:
                dist.reduce_scatter_tensor(master.grad, weight.grad, group=group)
            optimizer.step()
            if fault == "not gathered":
                weight.data[:2].copy_(master.data)
            else:
                dist.all_gather_into_tensor(weight.data, master.data, group)
            model.zero_grad()


@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize("reduces", [True, False])
def test_zero_redundancy_optimizer(mesh, checked, as_views, reduces):
    model = Model()
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), optim.Adam, mesh.get_group("dp"), parameters_as_bucket_view=as_views
    )
    with refused(None if reduces else "SPMD201"):
        for _ in range(2):
            loss_of(model).backward()
            if reduces:
                reduce(mesh, model)
            optimizer.step()
            optimizer.zero_grad()
    assert [kinds(p) for p in model.parameters()] == [[R, I], [R, V], [R, V]]
