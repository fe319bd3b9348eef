"""What is inferred from real ranks, and that the program then passes on a larger mesh."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types._profiles.as_annotations import as_source
from spmd_types._profiles.profile import join
from spmd_types.testing import fake_mesh
from tests.profiles.recording import Copy, Reduce, codes, record, section, signatures, train


class Mlp(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        torch.manual_seed(0)
        self.first = nn.Linear(4, 4)
        torch.manual_seed(1 + group.rank())
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4, bias=False)
        self.bias = nn.Parameter(torch.zeros(4))
        self.idle = nn.Parameter(torch.zeros(4))
        nn.init.zeros_(self.up.bias)
        self.register_buffer("positions", torch.arange(4.0))
        torch.manual_seed(9)

    def forward(self, x):
        return self.sharded(self.first(x + self.positions)) + self.bias

    def sharded(self, x):
        shares = self.down(self.up(Copy.apply(x, self.group)).tanh())
        return Reduce.apply(shares, self.group)


def tensor_parallel(mesh, steps=2, learns=True, reentrant=None):
    model = Mlp(mesh.get_group("tp"))
    if reentrant is not None:
        inner = model.sharded
        model.sharded = lambda x: checkpoint(inner, x, use_reentrant=reentrant)
    if learns:
        train(model, lambda: model(torch.randn(3, 4)).mean(), steps=steps)
    else:
        model(torch.randn(3, 4))


WANTED = {
    "first.weight": "I",
    "first.bias": "I",
    "up.weight": "S(0)",
    "up.bias": "S(0)",
    "down.weight": "S(1)",
    "bias": "I",
    "idle": "unknown",
}


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_tensor_parallelism(reentrant):
    inferred = record(tensor_parallel, 2, True, reentrant)
    assert section(inferred, "parameters") == WANTED
    assert section(inferred, "buffers") == {"positions": "equal"}
    assert section(inferred, "losses") == "I"
    found = {name: axes["(group)"] for (name, _), axes in signatures(inferred).items()}
    assert (found["Copy"]["x"], found["Copy"]["return"]) == ("I", "R")
    assert (found["Reduce"]["x"], found["Reduce"]["return"]) == ("P", "I")
    assert not inferred.diagnostics and not inferred.profile.conflicts()
    assert codes(inferred, tensor_parallel, 2, True, reentrant) == []


def test_one_step_is_enough_for_zeros_to_part():
    inferred = record(tensor_parallel, 1)
    assert section(inferred, "parameters") == WANTED
    assert "`up.bias`" in inferred.remarks[0]


def test_without_backward_zeros_stay_unknown_until_another_run_tells():
    early, full = record(tensor_parallel, 0, False), record(tensor_parallel)
    found = section(early, "parameters")
    assert (found["up.bias"], found["bias"]) == ("unknown", "unknown")
    assert (found["first.weight"], found["up.weight"]) == ("equal", "S(0)")
    assert join([early.profile, full.profile]) == full.profile


def data_parallel(mesh, how, differs=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    torch.manual_seed(dist.get_rank() * differs)

    def summed(grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad

    for parameter in model.parameters() if how == "hooks" else ():
        parameter.register_hook(summed)
    wrapped = nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
    reduce = (lambda _, grad: dist.all_reduce(grad)) if how == "loop" else lambda *_: None
    # Under this loss, the last bias has the same gradient on every rank.
    train(model, lambda: wrapped(torch.randn(3, 4)).mean() + model[1].weight.sum(), reduce)


@pytest.mark.parametrize("how", ["loop", "hooks", "ddp"])
def test_replicas_are_r_even_if_a_gradient_is_equal_by_chance(how):
    inferred = record(data_parallel, how)
    assert set(section(inferred, "parameters").values()) == {"R"}
    assert section(inferred, "buffers")["1:BatchNorm1d.running_mean"] == "V"
    assert section(inferred, "losses") == "P" and not inferred.diagnostics
    assert codes(inferred, data_parallel, how) == []
    assert codes(inferred, data_parallel, "never") == ["SPMD201"]


def test_drift_is_a_finding():
    (found,) = record(data_parallel, "never").diagnostics
    assert (found.code, found.axis) == ("SPMD702", "tp") and "`0.weight`" in found.message


def test_ranks_that_do_the_same_thing_teach_nothing():
    inferred = record(data_parallel, "loop", False)
    assert not inferred.profile.tree and [d.code for d in inferred.diagnostics] == ["SPMD701"]


def test_an_update_that_is_gathered_in_the_next_forward_is_no_drift():
    def lazily_gathered(mesh):
        torch.manual_seed(0)
        model = nn.Linear(4, 2, bias=False)

        def gather(*_):
            dist.all_gather(list(model.weight.data), model.weight.data[dist.get_rank()].clone())

        def keep_own_row(_, grad):
            dist.all_reduce(grad)
            grad[1 - dist.get_rank()] = 0

        model.register_forward_pre_hook(gather)
        train(model, lambda: model(torch.randn(3, 4) + dist.get_rank()).sum(), keep_own_row, 3)

    inferred = record(lazily_gathered)
    assert not inferred.diagnostics and section(inferred, "parameters") == {"weight": "R"}


def test_experts_that_are_declared_may_drift():
    def experts(mesh):
        torch.manual_seed(0)
        model = spmd.annotate(nn.Linear(4, 4), {"*": spmd.V})
        train(model, lambda: model(torch.randn(3, 4) + dist.get_rank()).square().sum())

    assert not record(experts).diagnostics


class GatherWithoutSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, x)
        return torch.cat(pieces)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


def own_piece_put_back(x):
    pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, x.detach())
    pieces[dist.get_rank()] = x
    return torch.cat(pieces)


GATHERS = {
    "sliced": GatherWithoutSum.apply,
    "put back": own_piece_put_back,
    "summed": lambda x: torch.cat(differentiable.all_gather(x)),
}


def contrastive(mesh, gather):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    torch.manual_seed(dist.get_rank())

    def loss():
        features = GATHERS[gather](model(torch.randn(3, 4)))
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))

    train(model, loss, lambda _, grad: dist.all_reduce(grad))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("gather", "loss"), [("sliced", "I"), ("put back", "R"), ("summed", "R")])
def test_an_equal_loss_is_counted_once_or_by_every_rank(gather, loss):
    inferred = record(contrastive, gather)
    assert section(inferred, "losses") == loss
    assert section(inferred, "parameters") == {"weight": "R", "bias": "R"}
    assert codes(inferred, contrastive, gather) == []


class FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, group, is_column):
        ctx.save_for_backward(x, weight)
        ctx.group, ctx.is_column = group, is_column
        y = x @ weight.T
        if not is_column:
            dist.all_reduce(y, group=group)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad_x = grad @ weight
        if ctx.is_column:
            dist.all_reduce(grad_x, group=ctx.group)
        return grad_x, grad.T @ x, None, None


class Fused(nn.Module):
    def __init__(self, group):
        super().__init__()
        torch.manual_seed(0)
        self.group, self.first = group, nn.Linear(4, 4)
        torch.manual_seed(1 + group.rank())
        self.up, self.down = nn.Parameter(torch.randn(6, 4)), nn.Parameter(torch.randn(4, 6))

    def forward(self, batch):
        hidden = FusedLinear.apply(self.first(batch["x"]), self.up, self.group, True)
        return FusedLinear.apply(hidden.tanh(), self.down, self.group, False).square().mean()


def fused(mesh):
    model, dp = Fused(mesh.get_group("tp")), mesh.get_group("dp")
    torch.manual_seed(dp.rank())
    reduce = lambda _, grad: dist.all_reduce(grad, group=dp)  # noqa: E731
    train(model, lambda: model(batch={"x": torch.randn(3, 4)}), reduce)


def test_a_function_has_a_signature_for_each_of_its_flags():
    inferred = record(fused, dp=2, tp=2)
    found = {call: axes for (_, call), axes in signatures(inferred).items()}
    assert found == {
        "x, weight, group, is_column=True": {
            "(group)": {"x": "I", "weight": "S(0)", "return": "S(1)"}
            | {"in forward": "none", "in backward": "all_reduce"}
        },
        "x, weight, group, is_column=False": {
            "(group)": {"x": "S(1)", "weight": "S(1)", "return": "I"}
            | {"in forward": "all_reduce", "in backward": "none"}
        },
    }
    assert section(inferred, "inputs", "dp")["(batch['x'])"] == "S(0)"
    assert not inferred.profile.conflicts()
    assert codes(inferred, fused, dp=8, tp=8) == []


def without_modules(mesh, depth, reduces=True):
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    torch.manual_seed(0)
    gain = torch.randn(4, requires_grad=True)
    torch.manual_seed(1 + tp.rank())
    layers = [
        (nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6, 4))) for _ in range(depth)
    ]
    parameters = [gain, *(each for layer in layers for each in layer)]
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    torch.manual_seed(9 + dp.rank())
    for _ in range(2):
        x = torch.randn(3, 4) * gain
        for up, down in layers:
            x = Reduce.apply((Copy.apply(x, tp) @ up).tanh() @ down, tp)
        x.square().mean().backward()
        for parameter in parameters[not reduces :]:
            dist.all_reduce(parameter.grad, group=dp)
        optimizer.step()
        optimizer.zero_grad()


def test_parameters_outside_modules_are_known_by_their_variables():
    inferred = record(without_modules, 2, dp=2, tp=2)
    wanted = {"gain": "I", "layers[*][0]": "S(1)", "layers[*][1]": "S(0)"}
    assert section(inferred, "variables") == wanted
    assert 'spmd.assert_type(gain, {"dp": R, "tp": I})' in as_source(inferred.profile)
    assert codes(inferred, without_modules, 5, dp=8, tp=8) == []
    assert codes(inferred, without_modules, 5, False, dp=8, tp=8) == ["SPMD201"]
    (found,) = record(without_modules, 2, False, dp=2, tp=2).diagnostics
    assert (found.code, found.axis) == ("SPMD702", "dp") and "`gain`" in found.message


class ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        top = logits.amax(-1, keepdim=True)
        dist.all_reduce(top, op=dist.ReduceOp.MAX)
        columns = torch.arange(logits.shape[-1]) + dist.get_rank() * logits.shape[-1]
        is_label, weights = columns == labels[:, None], (logits - top).exp()
        total, chosen = weights.sum(-1), ((logits - top) * is_label).sum(-1)
        dist.all_reduce(total)
        dist.all_reduce(chosen)
        ctx.save_for_backward(weights / total[:, None] - is_label.float())
        return total.log() - chosen, total

    @staticmethod
    def backward(ctx, grad, _):
        return ctx.saved_tensors[0] * grad[:, None], None


class Classifier(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.copy, self.cross_entropy = functions
        torch.manual_seed(0)
        self.first = nn.Linear(4, 4)
        torch.manual_seed(1 + dist.get_rank())
        self.head = nn.Linear(4, 3)
        torch.manual_seed(9)

    def forward(self, x, labels):
        logits = self.head(self.copy.apply(self.first(x), dist.group.WORLD))
        return self.cross_entropy.apply(logits, labels)[0].mean()


def classify(mesh):
    model = Classifier([Copy, ShardedCrossEntropy])
    train(model, lambda: model(torch.randn(5, 4), torch.randint(6, (5,))))


def test_what_is_shown_can_be_pasted_in_place_of_the_profile():
    inferred = record(classify)
    assert codes(inferred, classify) == []
    shown = "\n".join(as_source(inferred.profile))
    imports, mesh, state, inputs, loss, *functions = shown.split("\n\n# ")
    assert "set_current_mesh" in mesh
    with fake_mesh(tp=8):
        namespace = {"x": torch.randn(5, 4), "labels": torch.randint(6, (5,))}
        exec(imports, namespace)
        declared = []
        for text, cls in zip(functions, (Copy, ShardedCrossEntropy), strict=True):
            exec(
                "# " + text.replace("torch.autograd.Function", "base"),
                namespace | {"base": cls},
                made := {},
            )
            declared.append(made[cls.__name__])
        model = namespace["model"] = Classifier(declared)
        exec(f"# {state}\n# {inputs}", namespace)
        with spmd.typecheck(on_error="collect") as findings:
            namespace["loss"] = model(namespace["x"], namespace["labels"])
            exec(f"# {loss}\nloss.backward()", namespace)
            torch.optim.SGD(model.parameters()).step()
    assert not findings.diagnostics and not findings.summary.ops_unverified
