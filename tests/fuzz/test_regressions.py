"""Each kind of fault that the generator has found, and the correct programs that lie nearest."""

import pytest
import torch

import spmd_types as spmd
from spmd_types import I, V
from tests.fuzz.program import Program
from tests.fuzz.verdicts import try_program


def judged(text, mesh=(2,), **options):
    """The code of the refusal, or the outcome. Statements are separated by lines or semicolons."""
    lines = tuple(filter(None, map(str.strip, text.replace(";", "\n").splitlines())))
    verdict = try_program(Program(mesh, lines, **options))
    return verdict.reason if verdict.outcome == "refused" else verdict.outcome


@pytest.mark.parametrize("kind", "RI")
@pytest.mark.parametrize("write", ["t1[1:] = t2[1:]", "t1.add_(t2)", "t1.copy_(t2)"])
def test_a_write_to_a_reinterpreted_tensor_reaches_its_source(kind, write):
    program = f"""
        t0 = data((4,), {kind}); t2 = data((4,), V)
        t1 = reinterpret(t0, X, src={kind}, dst=V, expert_mode=True)
        {write}
    """
    assert judged(program) == "accepted"
    assert judged(program + "t3 = convert(t0, X, src=R, dst=P)") == "SPMD110"


def backward_from(name, kind):
    ending = {
        "R": "convert(t91, X, src=R, dst=P)",
        "V": "reinterpret(t91, X, src=V, dst=P)",
    }.get(kind, "t91 * 2")
    return f"; t91 = {name}.sum(); t92 = {ending}; backward(t92)"


@pytest.mark.parametrize("through", ["t1", "t1[1:]", "t1.clone()", "hooked(t1, X, 'keep')"])
@pytest.mark.parametrize(
    ("before", "write", "after"),
    [
        ("I", "t1.data.add_(t2)", "V"),
        ("I", "with torch.no_grad(): t1.copy_(t2)", "V"),
        ("V", "t3 = t1.detach(); raw_broadcast(t3, X)", "R"),
        ("V", "t3 = t1.data; raw_all_reduce(t3, X, 'sum'); t3.mul_(2)", "R"),
        ("V", "t3 = t1.detach(); all_reduce(t3, X, src=V, dst=R, inplace=True)", "R"),
    ],
)
def test_backward_through_a_type_that_changed_behind_autograd(before, write, after, through):
    program = f"""
        w0 = param((4,), {before}); t1 = w0.clone(); t2 = data((4,), V)
        {write}
        t4 = {through}
    """
    assert judged(program + "t5 = t4 * 2") == "accepted"
    assert judged(program + backward_from("t4", after)) == "SPMD208"


@pytest.mark.parametrize(("value", "outcome"), [("V", "SPMD208"), ("I", "accepted")])
def test_assigning_data_is_a_change_behind_autograd(value, outcome):
    program = f"w0 = param((4,), I); t1 = w0.clone(); t2 = data((4,), {value}); t1.data = t2"
    assert judged(program + backward_from("t1", value)) == outcome


@pytest.mark.parametrize("request_", ["t0.requires_grad_()", "t0.requires_grad = True"])
def test_a_new_leaf_keeps_what_was_written_through_its_views(request_):
    program = f"t0 = data((4,), R); t1 = data((2,), V); t0[:2] = t1; {request_}; t2 = t0 * 2"
    assert judged(program + "; t3 = convert(t2, X, src=R, dst=P)") == "SPMD110"


def test_an_unrecorded_change_is_measured_from_every_part():
    program = """
        w0 = param((4,), V); t1 = w0.clone(); t2 = data((2,), R); t3 = data((4,), R)
        t1[:2] = t2; t1.data.copy_(t3)
    """
    assert judged(program + backward_from("t1", "R")) == "SPMD208"


def test_an_unrecorded_change_is_measured_from_the_last_recorded_one():
    program = """
        w0 = param((4,), I); t1 = torch.zeros(4, dtype=f64); t2 = data((4,), V)
        t1[:] = w0; t1.data.add_(t2)
    """
    assert judged(program + backward_from("t1", "V")) == "SPMD208"


@pytest.mark.parametrize(
    "program",
    [
        # Noise on an R value: its V gradient is still a share.
        "w0 = param((4,), R); t1 = w0.clone(); t2 = data((4,), V); t1.data.add_(t2)"
        + backward_from("t1", "V"),
        # Filled before it took a gradient.
        "t1 = data((4,), V); t2 = data((2,), R); w0 = param((2,), V); t1[:2] = t2; t1[2:] = w0"
        + backward_from("t1", "V"),
        # A loss that is reduced for logging.
        "w0 = param((4,), V); t1 = w0.sum(); t2 = reinterpret(t1, X, src=V, dst=P)"
        "; t3 = t2.detach(); raw_all_reduce(t3, X, 'sum'); t4 = t2 / 2; backward(t2)",
        # A constant in part of an I tensor.
        "w0 = param((4,), I); t1 = w0.clone(); t2 = torch.ones(2, dtype=f64); t1[:2] = t2"
        + backward_from("t1", "I"),
    ],
)
def test_writes_that_leave_the_gradient_right(program):
    assert judged(program) == "accepted"


@pytest.mark.parametrize("write", ["t1[:2] = w2", "t1[:2].add_(w2)", "t1[:] = torch.cat([w2, w2])"])
@pytest.mark.parametrize("reader", ["t0", "t1"])
@pytest.mark.parametrize(("buffer", "weight"), ["RI", "IR"])
def test_all_views_take_the_kind_of_the_gradient_written_to_one(buffer, weight, write, reader):
    program = f"t0 = data((8,), {buffer}); t1 = t0[::2]; w2 = param((2,), {weight}); {write}"
    assert judged(program + backward_from(reader, weight)) == "accepted"
    assert judged(program + backward_from(reader, buffer)) in ("SPMD110", "SPMD202")


def test_zeroing_a_replicated_alias_leaves_its_source_invariant():
    program = "w0 = param((4,), I); t1 = w0.clone(); t2 = convert(t1, X, src=I, dst=R); t2.zero_()"
    assert judged(program + backward_from("t1", "I")) == "accepted"
    assert judged(program + backward_from("t1", "R")) == "SPMD110"


def test_a_constant_beside_an_invariant_part_does_not_make_it_replicated():
    program = """
        t1 = torch.zeros(4, dtype=f64); w2 = param((2,), I); t3 = data((2,), R)
        t1[:2] = w2; t1[2:] = t3
    """
    assert judged(program + backward_from("t1", "I")) == "accepted"


@pytest.mark.parametrize(
    ("target", "value", "outcome"),
    [
        ("data((2, 4), S(1))", "data((1, 4), R)", "SPMD301"),
        ("data((2, 4), R)", "data((1, 4), S(1))", "SPMD301"),
        ("data((2, 4), S(1))", "data((1, 4), S(0))", "SPMD303"),
        ("data((2, 4), S(1))", "data((1, 1), R)", "accepted"),
        ("data((2, 4), S(1))", "data((1, 4), S(1))", "accepted"),
        ("torch.zeros(2, 4, dtype=f64)", "data((1, 4), S(1))", "accepted"),
    ],
)
def test_a_replicated_part_as_long_as_a_piece_is_no_shard(target, value, outcome):
    program = f"t0 = {target}; t1 = {value}; t0[:1] = t1; t2 = t0.sum()"
    assert judged(program, local=False) == outcome


@pytest.mark.parametrize("alias", ["w0", "w0.data", "w0.detach().t().t()"])
@pytest.mark.parametrize(
    ("value", "outcome"),
    [
        ("data((4, 4), S(0), S(0))", "accepted"),
        ("data((4, 4), S(0), S(1))", "SPMD107"),
        ("convert(data((8, 4), R, S(0)), X, src=R, dst=S(0))", "SPMD107"),
    ],
)
def test_a_parameter_keeps_its_sharding_through_any_alias(alias, value, outcome):
    program = (
        f"w0 = param((4, 4), S(0), S(0)); t1 = {value}; with torch.no_grad(): {alias}.copy_(t1)"
    )
    assert judged(program, (2, 2), local=False) == outcome


@pytest.mark.parametrize(("left", "outcome"), [("R", "SPMD303"), ("S(1)", "accepted")])
@pytest.mark.parametrize("product", ["t0 @ t1", "F.linear(t0, t1.t())"])
def test_a_contracted_dim_of_size_one_is_not_a_broadcast(left, product, outcome):
    program = f"t0 = data((4, 1), {left}); t1 = data((1, 4), S(0)); t2 = {product}"
    assert judged(program, local=False) == outcome


@pytest.mark.parametrize(
    ("total", "outcome"),
    [
        ("t0 + t1", "SPMD207"),
        ("torch.stack([t0, t1]).sum(0)", "SPMD207"),
        ("torch.cat([t0[None], t1[None]]).sum(0)", "SPMD207"),
        ("torch.stack([t0, t1]).sin().sum(0)", "accepted"),
    ],
)
def test_reducing_a_gradient_in_place_while_another_term_holds_it(total, outcome):
    program = f"""
        w8 = param((4,), V); t0 = w8 * 2
        t1 = custom(t0, X, src=P, dst=R, backward='sum_in_place')
        t2 = {total}; t3 = t2.sin()
    """
    assert judged(program + backward_from("t3", "V")) == outcome


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def _with_hook(x):
    x.register_hook(lambda grad: grad)
    return x


@pytest.mark.parametrize(
    "passes_on",
    [
        spmd.register_local_autograd_function(Identity).apply,
        _with_hook,
        lambda x: _with_hook(x + 0),
    ],
)
@pytest.mark.parametrize("kind", [I, V])
def test_checking_does_not_make_a_gradient_share_memory_with_the_seed(passes_on, kind):
    axis = spmd.MeshAxis.of(2, 1)
    w = spmd.assert_type(torch.nn.Parameter(torch.rand(4)), {axis: kind})
    seed = spmd.assert_type(torch.rand(4), {axis: kind})
    with spmd.typecheck():
        passes_on(w).backward(seed)
    assert torch.equal(w.grad, seed)
    assert w.grad.data_ptr() != seed.data_ptr()


@pytest.mark.parametrize("read", ["t1[[-1, 0]]", "t1[::2].contiguous()", "t1.to(torch.float32)"])
def test_an_op_that_may_be_a_view_reads_its_operand_when_it_copies(read):
    program = f"""
        w0 = param((4,), I); t1 = w0.clone(); t2 = t1.detach(); w3 = param((4,), V)
        t2.mul_(w3); t4 = {read}
    """
    assert judged(program + backward_from("t4", "V")) == "SPMD208"


@pytest.mark.parametrize("join", ["torch.cat([t0, t1], 0)", "torch.stack([t0, t1])"])
def test_what_is_joined_to_pieces_of_length_one_is_a_broadcast(join):
    program = "t0 = data((3, {0}), R); t1 = data((3, {0}), S(1)); t2 = " + join
    assert judged(program.format(1), local=False) == "accepted"
    assert judged(program.format(2), local=False) == "SPMD303"


def test_a_view_of_a_tensor_changed_without_grad_is_sharded_by_its_rule():
    program = """
        w0 = param((2,), S(0), S(0)); t1 = w0.clone(); w2 = param((2,), R, S(0))
        with torch.no_grad(): t1.copy_(w2)
        t3 = t1.unflatten(0, (-1, 2))
    """
    assert judged(program, (2, 2), local=False) == "accepted"


def test_a_declaration_that_refines_its_input_does_not_hide_an_unrecorded_write():
    program = """
        w0 = param((2, 2), I); t1 = w0.clone(); t2 = t1.detach(); t3 = data((2, 1), V)
        t2[:, :1] = t3; t4 = custom(t1, X, src=S(1), dst=R, backward='sum_piece')
    """
    assert judged(program + backward_from("t4", "R")) == "SPMD208"


def test_a_refused_write_with_one_operand_is_reported():
    program = """
        w0 = param((2, 4), I); t1 = w0.clone(); w3 = param((4,), S(0))
        t2 = reinterpret(t1, X, src=I, dst=R, expert_mode=True); t2[1] = w3
        t4 = t1.narrow(0, 0, 1); t4.neg_()
    """
    assert judged(program, local=False) == "SPMD102"
