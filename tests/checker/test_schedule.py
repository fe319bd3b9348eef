"""`typecheck(steps=, every=)` in one process: when it leaves, and what it finds on coming back."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from spmd_types._checker.schedule.counting import OptimizerSteps
from spmd_types._core.diagnostics.findings import Summary
from spmd_types.testing import fake_mesh
from tests.helpers import refused

pytestmark = pytest.mark.usefixtures("dp", "own_optimizers")


@pytest.fixture
def dp():
    with fake_mesh(dp=2) as mesh:
        yield mesh


def replica():
    model = nn.Linear(4, 4)
    for parameter in model.parameters():
        spmd.assert_type(parameter, R)
    return model


def batch():
    return spmd.assert_type(torch.randn(2, 4), V)


def backward(model, x=None):
    loss = spmd.assert_type(model(batch() if x is None else x).square().sum(), P)
    loss.backward()
    return loss


def reduce(*models):
    for model in models:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


class Trainer:
    def __init__(self, kind=torch.optim.AdamW):
        self.model = replica()
        self.optimizer = kind(self.model.parameters(), lr=0.01)

    def step(self, x=None, reduces=True):
        was_checked = spmd.is_type_checking()
        backward(self.model, x)
        if reduces:
            reduce(self.model)
        update(self.optimizer)
        return was_checked


def numbers(flags):
    return tuple(number for number, flag in enumerate(flags, 1) if flag)


def assert_clean(findings, steps, verified=2):
    summary = findings.summary
    assert not findings.diagnostics, str(findings)
    assert summary.checked_steps == steps
    assert (summary.parameters.verified, summary.parameters.trained) == (verified, verified)


def later(**options):
    return spmd.typecheck(steps=2, every=5, on_error="raise", **options)


@pytest.mark.parametrize(
    ("steps", "every", "checked", "words"),
    [
        (3, None, (1, 2, 3), "in steps 1 to 3"),
        (1, None, (1,), "in step 1"),
        (None, 4, (1, 4, 8), "in steps 1, 4 and 8"),
        (3, 4, (1, 2, 3, 4, 8), "in steps 1 to 4 and 8"),
        (None, 1, tuple(range(1, 10)), "in steps 1 to 9"),
        (20, None, tuple(range(1, 10)), "in steps 1 to 9"),
    ],
)
def test_the_steps_that_are_checked(steps, every, checked, words):
    trainer = Trainer()
    with spmd.typecheck(steps=steps, every=every, on_error="raise") as findings:
        assert numbers([trainer.step() for _ in range(9)]) == checked
    assert_clean(findings, checked)
    assert str(findings.summary).splitlines()[0].endswith(words)
    assert not findings.summary.unverified


def test_a_long_list_of_steps_is_cut():
    summary = Summary(1, 0, (), checked_steps=(1, 2, 3, *range(1000, 50_001, 1000)))
    assert str(summary).endswith("in steps 1 to 3, 1000, 2000, 3000, ... and 50000")


@pytest.mark.parametrize("name", ["steps", "every"])
@pytest.mark.parametrize("count", [0, -1, 1.5, True, "3"])
def test_a_bad_count(name, count):
    with pytest.raises(ValueError, match=f"`{name}` must be a positive number of steps"):
        spmd.typecheck(**{name: count})


def state_of_pytorch():
    owners = (torch.Tensor, torch.autograd, nn.Module, dist.ProcessGroup, torch.autograd.Variable)
    return [dict(vars(each)) for each in owners], list(sys.meta_path)


def our_calls(function):
    calls = []
    sys.setprofile(lambda frame, *_: calls.append(frame.f_globals.get("__name__", "")))
    try:
        function()
    finally:
        sys.setprofile(None)
    return {name for name in calls if name.startswith("spmd_types")}


@pytest.mark.parametrize("every", [None, 100])
def test_nothing_is_left_between_checked_steps(every):
    trainer, x = Trainer(), batch()
    trainer.step()
    before = state_of_pytorch()

    def plain_step():
        trainer.model(x).sum().backward()
        reduce(trainer.model)
        update(trainer.optimizer)

    with spmd.typecheck(steps=2, every=every):
        for _ in range(2):
            trainer.step()
        assert not _get_current_function_mode_stack()
        assert state_of_pytorch() == before
        plain_step()
        ran = our_calls(plain_step)
    counting = {"_checker.schedule", "_runtime.scope", "_runtime.tracebacks", "_torch"}
    assert all(name.removeprefix("spmd_types.").startswith(tuple(counting)) for name in ran)
    assert bool(ran) == bool(every)


def test_the_weights_are_those_of_an_unchecked_run():
    def train(block):
        torch.manual_seed(0)
        trainer = Trainer()
        with block:
            for _ in range(11):
                trainer.step()
        return trainer.model.weight

    assert torch.equal(train(later()), train(contextlib.nullcontext()))


@pytest.mark.parametrize("start", [3, 5, 6])
def test_a_fault_that_starts_later_is_found_in_the_next_checked_step(start):
    trainer, number = Trainer(), 0
    with refused(201), later():
        for number in range(1, 12):
            trainer.step(reduces=number < start)
    assert number == (5 if start <= 5 else 10)
    assert not _get_current_function_mode_stack()


def test_a_later_fault_in_forward_with_a_batch_from_an_unchecked_step():
    up = spmd.assert_type(nn.Parameter(torch.randn(4, 4)), {"dp": S(1)})
    down = spmd.assert_type(nn.Parameter(torch.randn(4, 4)), {"dp": S(0)})
    optimizer, x = torch.optim.SGD([up, down], lr=0.01), spmd.assert_type(torch.ones(2, 4), R)
    with refused(103), later(local=False):
        for number in range(1, 7):
            y = x @ up @ down
            y = y if number >= 4 else spmd.all_reduce(y, "dp", dst=I)
            y.tanh().sum().backward()
            update(optimizer)
    assert number == 5


def test_a_decorated_step_counts_across_its_calls():
    trainer = Trainer()
    step = spmd.typecheck(steps=2, every=5)(trainer.step)
    assert numbers([step() for _ in range(14)]) == (1, 2, 5, 10)
    assert not _get_current_function_mode_stack()
    with refused(201):
        step(reduces=False)


def test_inner_blocks_follow_the_outermost():
    trainer = Trainer()
    step = spmd.typecheck(on_error="raise", steps=1)(trainer.step)
    with later() as findings:
        assert numbers([step() for _ in range(11)]) == (1, 2, 5, 10)
    assert_clean(findings, (1, 2, 5, 10))
    with spmd.typecheck():
        assert all(step() for _ in range(3))


class Quiet(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)


@pytest.mark.parametrize("first", [1, 4])
@pytest.mark.parametrize(
    "block",
    [
        *(spmd.set_current_mesh, spmd.local, spmd.typecheck, Quiet, default_device),
        lambda: torch.device("cpu"),
    ],
)
def test_a_block_of_the_programs_that_spans_leaving_or_coming_back(block, first):
    trainer = Trainer()
    with later() as findings:
        flags = [trainer.step() for _ in range(first - 1)]
        with block():
            flags += [trainer.step() for _ in range(first, 5)]
        flags += [trainer.step() for _ in range(2)]
        assert not _get_current_function_mode_stack()
    assert numbers(flags) == (1, 2, 5)
    assert_clean(findings, (1, 2, 5))


@pytest.mark.parametrize(
    ("owner", "name"), [(torch.Tensor, "backward"), (dist.ProcessGroup, "allreduce")]
)
def test_a_patch_of_the_programs_over_the_checkers_stays(owner, name, monkeypatch):
    trainer, steps = Trainer(), set()
    monkeypatch.setattr(owner, name, vars(owner)[name])  # To have it restored.
    with later() as findings:
        checkers = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: steps.add(number) or checkers(*args, **kwargs))
        for number in range(1, 8):  # noqa: B007
            trainer.step()
    assert steps == set(range(1, 8))
    assert_clean(findings, (1, 2, 5))


def test_a_pause_that_began_while_away_holds():
    trainer = Trainer()
    with later():
        flags = [trainer.step() for _ in range(3)]
        with spmd.no_typecheck():
            flags += [trainer.step(reduces=False) for _ in range(6)]
        flags += [trainer.step() for _ in range(2)]
    assert numbers(flags) == (1, 2, 10)


def test_a_local_block_that_began_while_away_holds_until_it_ends():
    trainer = Trainer()
    with later(local=False):
        with spmd.local():
            for _ in range(2):
                trainer.step()
        with spmd.local():
            for _ in range(2):
                trainer.step()
            trainer.model(batch())
        with refused(301):
            trainer.model(batch())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_and_clipping(set_to_none):
    trainer = Trainer()
    with later() as findings:
        for number in range(1, 12):
            for _ in range(1 + number % 3):
                backward(trainer.model)
            reduce(trainer.model)
            nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
            trainer.optimizer.step()
            trainer.optimizer.zero_grad(set_to_none)
    assert_clean(findings, (1, 2, 5, 10))
    assert not findings.summary.unverified


@pytest.mark.parametrize("steps", [1, 2])
def test_two_optimizers_make_one_step(steps):
    first, second = Trainer(), Trainer(torch.optim.SGD)
    model, flags = nn.Sequential(first.model, second.model), []
    with spmd.typecheck(steps=steps, every=5, on_error="raise") as findings:
        for _ in range(6):
            backward(model)
            reduce(model)
            update(first.optimizer)
            flags.append(spmd.is_type_checking())
            update(second.optimizer)
    assert numbers(flags) == (*range(1, steps + 1), 5)
    assert_clean(findings, numbers(flags), verified=4)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = torch.optim.SGD(parameters, lr=lr)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        before = spmd.is_type_checking()
        self.inner.step()
        assert spmd.is_type_checking() == before


def test_an_optimizer_inside_another():
    trainer = Trainer(Lookahead)
    with later() as findings:
        assert numbers([trainer.step() for _ in range(6)]) == (1, 2, 5)
    assert_clean(findings, (1, 2, 5))


def test_an_optimizer_that_no_checked_step_reaches_is_unknown():
    with spmd.typecheck(steps=2, on_error="raise") as findings:
        critic, generator = Trainer(), Trainer()
        for _ in range(4):
            critic.step()
        generator.step()
    verdict = findings.summary.parameters
    assert (verdict.verified, verdict.unknown) == (2, 2)
    assert "no update in the steps that were checked" in str(verdict.warning())


@pytest.mark.parametrize("reduces", [True, False])
def test_a_model_that_is_replaced_while_away(reduces):
    with refused(None if reduces else 201), later() as findings:
        trainer = Trainer()
        for number in range(1, 7):
            if number == 4:
                old, trainer = weakref.ref(trainer.model.weight), Trainer()
                assert old() is None
            trainer.step(reduces=reduces or number < 4)
        assert_clean(findings, (1, 2, 5), verified=4)


def test_a_checkpoint_and_a_new_optimizer_while_away(tmp_path):
    trainer = Trainer()
    with later() as findings:
        for number in range(1, 7):
            if number == 2:
                torch.save(
                    [trainer.model.state_dict(), trainer.optimizer.state_dict()], tmp_path / "c"
                )
            if number == 4:
                weights, moments = torch.load(tmp_path / "c")
                trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
                trainer.model.load_state_dict(weights)
                trainer.optimizer.load_state_dict(moments)
            trainer.step()
    assert_clean(findings, (1, 2, 5))


def test_a_batch_that_was_fetched_while_away_needs_no_type():
    trainer = Trainer()
    with later() as findings:
        upcoming = batch()
        for _ in range(6):
            x = upcoming
            upcoming = batch() if spmd.is_type_checking() else torch.randn(2, 4)
            trainer.step(x)
    assert_clean(findings, (1, 2, 5))
    assert any("not followed in full" in each.reason for each in findings.summary.unverified)


def summed_in_place(state):
    dist.all_reduce(state)


def broadcast_in_place(state):
    dist.broadcast(state, 0)


def filled_through_data(state):
    state.data.copy_(torch.randn(4))


@pytest.mark.parametrize(
    ("kind", "change", "use", "frozen"),
    [
        (P, summed_in_place, lambda state, weight: state.exp(), False),
        (P, summed_in_place, lambda state, weight: state.exp(), True),
        (V, broadcast_in_place, lambda state, weight: weight.detach().add_(state), False),
        (R, filled_through_data, lambda state, weight: dist.all_reduce(state * 2), False),
        (I, filled_through_data, lambda state, weight: spmd.all_reduce(state, "dp", dst=R), False),
    ],
)
def test_a_type_that_changes_with_no_trace_while_away(kind, change, use, frozen):
    trainer, state = Trainer(), spmd.assert_type(torch.randn(4), kind)
    with later() as findings, contextlib.ExitStack() as stack:
        if frozen:
            gc.freeze()
            stack.callback(gc.unfreeze)
        for number in range(1, 6):
            if number == 3:
                change(state)
            if number == 5:
                use(state, trainer.model.weight)
            trainer.step()
    assert_clean(findings, (1, 2, 5))


def test_a_bucket_that_is_filled_again_while_away():
    trainer = Trainer()
    with later() as findings:
        flat = torch.zeros(8)
        front, back = flat.split(4)
        front.copy_(spmd.assert_type(torch.randn(4), P))
        for number in range(1, 6):
            if number == 3:
                dist.all_reduce(flat)
                spmd.assert_type(front, R)
            if number == 5:
                flat.exp(), front.exp(), back.exp()
            trainer.step()
    assert_clean(findings, (1, 2, 5))


def test_a_collective_that_is_waited_for_while_away():
    trainer = Trainer()
    with later() as findings:
        total = spmd.assert_type(torch.rand(()), P)
        trainer.step()
        work = dist.all_reduce(total, async_op=True)
        trainer.step()
        work.wait()
        for _ in range(2):
            trainer.step()
        total.log()
        trainer.step()
    assert_clean(findings, (1, 2, 5))


def test_running_sums_and_evaluation():
    trainer, other = Trainer(), batch()
    with later() as findings:
        total, mean = torch.zeros(()), torch.zeros(4)
        for number in range(1, 12):
            total += backward(trainer.model).detach()
            reduce(trainer.model)
            update(trainer.optimizer)
            with torch.inference_mode():
                mean = 0.9 * mean + 0.1 * trainer.model(other).mean(0)
            if number % 2:
                dist.all_reduce(total)
                total = torch.zeros_like(total.exp())
    assert_clean(findings, (1, 2, 5, 10))


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("fault", [None, 7])
def test_updates_by_hand(passes, fault):
    model, number = replica(), 0
    with refused(fault and 104), later() as findings:
        for number in range(1, 13):
            for _ in range(passes):
                backward(model)
            assert spmd.is_type_checking() == (number in (1, 2, 4, 5, 9, 10))
            if not fault or number < fault:
                reduce(model)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
                    parameter.grad = None
        assert_clean(findings, (1, 2, 5, 10))
    assert number == (10 if fault else 12)


def test_optimizers_that_step_inside_backward():
    model = replica()
    optimizers = {each: torch.optim.SGD([each], lr=0.01) for each in model.parameters()}

    def apply(parameter):
        dist.all_reduce(parameter.grad)
        update(optimizers[parameter])

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(apply)
    with later() as findings:
        flags = [(spmd.is_type_checking(), backward(model))[0] for _ in range(7)]
    assert numbers(flags) == (1, 2, 5)
    assert_clean(findings, (1, 2, 5))


def test_a_report_covers_the_first_steps(tmp_path):
    trainer = Trainer()
    with later(report=tmp_path) as findings:
        for _ in range(2):
            trainer.step()
        assert list(tmp_path.glob("*.html")) and not torch._C._len_torch_dispatch_stack()
        for _ in range(4):
            trainer.step()
    assert findings.summary.checked_steps == (1, 2, 5)


def test_compiled_code_is_compiled_once_while_away():
    trainer, graphs = Trainer(), []
    trainer.model = torch.compile(trainer.model, backend=lambda g, _: graphs.append(g) or g)
    with later() as findings:
        compiled = [(trainer.step(), len(graphs))[1] for _ in range(12)]
    assert compiled == [0, 0, *[1] * 10]
    assert_clean(findings, (1, 2, 5, 10))


@settings(max_examples=50)
@given(st.lists(st.integers(1, 4), max_size=3), st.integers(0, 3), st.integers(1, 12))
def test_steps_are_those_of_the_busiest_optimizer(periods, place, count):
    """The others update once in each of their periods, and each after a forward of its own."""
    periods.insert(place, 1)
    optimizers = [torch.optim.SGD([nn.Parameter(torch.ones(1))]) for _ in periods]
    steps, last = OptimizerSteps(), 0
    for number in range(1, count + 1):
        for optimizer, period in zip(optimizers, periods, strict=True):
            if number % period == 0:
                optimizer.param_groups[0]["params"][0] * 2
                last = steps.begin(optimizer)
                steps.end()
        assert last in (number, number + 1) and number - 1 <= steps.done <= number
