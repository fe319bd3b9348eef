"""Every operation, its gradient and the gradient of that, against arithmetic on lists of ranks."""

import pytest
import torch

import spmd_types as spmd
from spmd_types import I, P, R, S, V


# Each of these takes and returns what the ranks of one group hold, in order.
def same(xs):
    return xs


def total(xs):
    return [sum(xs)] * len(xs)


def mean(xs):
    return [sum(xs) / len(xs)] * len(xs)


def divided(xs):
    return [x / len(xs) for x in xs]


def first_only(xs):
    return [x * (rank == 0) for rank, x in enumerate(xs)]


def stack(dim):
    return lambda xs: [torch.stack(xs, dim)] * len(xs)


def cat(dim):
    return lambda xs: [torch.cat(xs, dim)] * len(xs)


def index(dim):
    return lambda xs: [x.select(dim, rank) for rank, x in enumerate(xs)]


def piece(dim, sizes=None):
    return lambda xs: [x.split(sizes or x.shape[dim] // len(xs), dim)[r] for r, x in enumerate(xs)]


def among_zeros(join, dim):
    return lambda xs: [
        join([x * (k == rank) for k in range(len(xs))], dim) for rank, x in enumerate(xs)
    ]


def restack(cut, joined):
    return lambda xs: [torch.stack([x.select(cut, r) for x in xs], joined) for r in range(len(xs))]


def recut(cut, joined):
    return lambda xs: [
        torch.cat([x.chunk(len(xs), cut)[r] for x in xs], joined) for r in range(len(xs))
    ]


def then(first, second):
    return lambda xs: second(first(xs))


def case(op, src, dst, forward, backward, /, **options):
    name = "-".join([op, repr(src), repr(dst), *(f"{k}={v}" for k, v in options.items())])
    if op in ("convert", "reinterpret"):
        options["expert_mode"] = True
    return pytest.param(op, src, dst, options, forward, backward, id=name.replace(" ", ""))


CASES = [
    *(case("all_reduce", src, R, total, total) for src in (P, V)),
    *(case("all_reduce", src, I, total, same) for src in (P, V)),
    case("all_reduce", P, R, total, total, inplace=True),
    case("all_reduce", P, I, mean, divided, inplace=True, op="avg"),
    case("all_reduce", V, R, mean, mean, op="avg"),
    case("all_reduce", P, R, total, total, async_op=True, backward_options={"async_op": True}),
    case("all_gather", V, R, stack(0), then(total, index(0))),
    case("all_gather", V, R, stack(3), then(total, index(3)), gather_dim=-1),
    case("all_gather", V, I, stack(1), index(1), gather_dim=1),
    case("all_gather", S(0), R, cat(0), then(total, piece(0)), async_op=True),
    case("all_gather", S(1), R, cat(1), then(total, piece(1)), async_op=True),
    case("all_gather", S(-1), I, cat(2), piece(2), gather_dim=2),
    case("unshard", S(2), R, cat(2), then(total, piece(2))),
    *(case("reduce_scatter", src, V, then(total, index(0)), stack(0)) for src in (P, V)),
    case("reduce_scatter", P, V, then(total, index(1)), stack(1), scatter_dim=-2),
    case("reduce_scatter", V, S(0), then(total, piece(0)), cat(0)),
    case("reduce_scatter", P, S(2), then(total, piece(2)), cat(2), async_op=True),
    case("reduce_scatter", V, S(2), then(mean, piece(2)), then(cat(2), divided), op="avg"),
    case("all_to_all", V, V, restack(0, 0), restack(0, 0)),
    case("all_to_all", V, V, restack(1, 2), restack(2, 1), split_dim=1, concat_dim=-1),
    case("all_to_all", S(0), S(2), recut(2, 0), recut(0, 2)),
    case("all_to_all", S(2), S(2), recut(2, 2), recut(2, 2)),
    case("all_to_all", S(2), V, recut(2, 1), recut(1, 2), concat_dim=1),
    case("all_to_all", V, S(1), recut(2, 1), recut(1, 2), split_dim=2),
    case("convert", R, I, same, first_only),
    case("convert", I, R, same, total),
    case("convert", R, V, index(0), among_zeros(torch.stack, 0)),
    case("convert", R, S(2), piece(2), among_zeros(torch.cat, 2)),
    case("convert", I, V, index(0), stack(0)),
    case("convert", I, S(2), piece(2), cat(2)),
    case("convert", R, P, first_only, first_only),
    case("convert", I, P, first_only, same),
    case("convert", V, P, among_zeros(torch.stack, 0), index(0)),
    case("convert", S(2), P, among_zeros(torch.cat, 2), piece(2)),
    case("shard", I, S(-1), piece(2), cat(2)),
    case("reinterpret", R, I, same, first_only),
    *(case("reinterpret", I, dst, same, total) for dst in (R, V, P)),
    *(case("reinterpret", *pair, same, same) for pair in [(R, V), (R, P), (V, P)]),
    case("redistribute", V, R, stack(0), then(total, index(0))),
    case("redistribute", S(2), I, cat(2), piece(2)),
    case("redistribute", P, I, total, same),
    case("redistribute", P, S(2), then(total, piece(2)), cat(2)),
    case("redistribute", S(2), S(1), recut(1, 2), recut(2, 1)),
    case("redistribute", R, I, same, first_only),
    case("redistribute", S(1), P, among_zeros(torch.cat, 1), piece(1)),
]


def draw(typ, shapes, seed):
    """Whole numbers, which add up exactly in any order."""
    generator = torch.Generator().manual_seed(seed)
    xs = [torch.randint(-99, 99, shape, generator=generator).double() for shape in shapes]
    return xs[:1] * len(xs) if typ in (R, I) else xs


def strided(x):
    return torch.stack([x, x], -1)[..., 0]


def derivatives(operation, layout=torch.clone):
    def program(x, seed, direction):
        x, seed = x.requires_grad_(), seed.requires_grad_()
        y = operation(layout(x))
        (once,) = torch.autograd.grad(y, x, layout(seed), retain_graph=True)
        (grad,) = torch.autograd.grad(y, x, layout(seed), create_graph=True)
        (second,) = torch.autograd.grad(grad, seed, layout(direction))
        return y, once, grad, second, operation(layout(x.detach()))

    return program


def in_groups(compute, groups, held):
    results = {}
    for group in groups:
        results.update(zip(group, compute([held[rank] for rank in group]), strict=True))
    return [results[rank] for rank in sorted(results)]


def check(on_ranks, mesh, groups, program, src, dst, shapes, forward, backward):
    def drawn(typ, shapes, seed):
        by_group = {g: draw(typ, [shapes[rank] for rank in g], seed + g[0]) for g in groups}
        held = {rank: x for g in groups for rank, x in zip(g, by_group[g], strict=True)}
        return [held[rank] for rank in sorted(held)]

    xs, directions = drawn(src, shapes, 0), drawn(src, shapes, 10)
    ys = in_groups(forward, groups, xs)
    seeds = drawn(dst.backward_type(), [y.shape for y in ys], 20)
    grads = in_groups(backward, groups, seeds)
    # The operations are linear, so the backward of their backward is their forward.
    expected = [ys, grads, grads, in_groups(forward, groups, directions), ys]
    found = on_ranks(program, mesh, xs, seeds, directions)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mesh", "groups", "layout"),
    [({"a": 4}, [(0, 1, 2, 3)], torch.clone), ({"a": 2, "b": 2}, [(0, 2), (1, 3)], strided)],
    ids=["four", "strided"],
)
@pytest.mark.parametrize(("op", "src", "dst", "options", "forward", "backward"), CASES)
def test_every_pair(on_ranks, mesh, groups, layout, op, src, dst, options, forward, backward):
    program = derivatives(lambda x: getattr(spmd, op)(x, "a", src=src, dst=dst, **options), layout)
    shapes = [(mesh["a"], mesh["a"], 8)] * 4
    check(on_ranks, mesh, groups, program, src, dst, shapes, forward, backward)


def check_on_four(on_ranks, operation, *rest):
    check(on_ranks, {"a": 4}, [(0, 1, 2, 3)], derivatives(operation), *rest)


def test_gathering_numbers(on_ranks):
    def gather(x):
        return spmd.all_gather(x, "a", dst=R)

    check_on_four(on_ranks, gather, V, R, [()] * 4, stack(0), then(total, index(0)))


@pytest.mark.parametrize("sizes", [[3, 0, 1, 2], [2, 2, 2, 2]], ids=str)
@pytest.mark.parametrize("dst", [R, I], ids=repr)
def test_uneven_gather(on_ranks, sizes, dst):
    def gather(x):
        return spmd.all_gather(x, "a", src=S(1), dst=dst, split_sizes=sizes)

    backward = then(total if dst is R else same, piece(1, sizes))
    check_on_four(on_ranks, gather, V, dst, [(2, size) for size in sizes], cat(1), backward)


@pytest.mark.parametrize("dim", [0, 1])
def test_uneven_scatter(on_ranks, dim):
    def scatter(x):
        return spmd.reduce_scatter(x, "a", dst=S(dim), split_sizes=[3, 0, 1, 2])

    forward = then(total, piece(dim, [3, 0, 1, 2]))
    check_on_four(on_ranks, scatter, P, V, [(6, 6)] * 4, forward, cat(dim))


ROWS_SENT = [[1, 0, 2, 1], [0, 0, 0, 0], [3, 1, 0, 2], [1, 1, 1, 1]]
ROWS_RECEIVED = [list(column) for column in zip(*ROWS_SENT, strict=True)]


def own_row(table):
    """This rank's row. Among simulated ranks, each entry holds a number for every rank."""
    local = torch.distributed._local_tensor if hasattr(torch.distributed, "_local_tensor") else None
    if local is None or local.enabled_local_tensor_mode() is None:
        return table[torch.distributed.get_rank()]
    columns = zip(*table, strict=True)
    return [torch.SymInt(local.LocalIntNode(dict(enumerate(column)))) for column in columns]


@pytest.mark.parametrize("typ", [V, S(0)], ids=repr)
def test_uneven_exchange(on_ranks, typ):
    def exchange(x):
        sizes = {"input_split_sizes": own_row(ROWS_SENT)}
        sizes["output_split_sizes"] = own_row(ROWS_RECEIVED)
        return spmd.all_to_all(x, "a", src=typ, dst=typ, **sizes)

    def sending(table):
        return lambda xs: [
            torch.cat([x.split(row)[rank] for x, row in zip(xs, table, strict=True)])
            for rank in range(4)
        ]

    shapes = [(sum(row), 3) for row in ROWS_SENT]
    check_on_four(on_ranks, exchange, V, V, shapes, sending(ROWS_SENT), sending(ROWS_RECEIVED))


@pytest.mark.parametrize("op", ["all_reduce", "convert"])
def test_the_expanded_gradient_of_a_sum(on_ranks, op):
    def program(x):
        y = getattr(spmd, op)(x.requires_grad_(), "a", src=P if op == "all_reduce" else I, dst=R)
        return torch.autograd.grad(y.sum(), x)

    (grads,) = on_ranks(program, {"a": 4}, [torch.ones(2, 3)] * 4)
    torch.testing.assert_close(grads, [torch.full((2, 3), 4.0)] * 4)


def test_summing_in_a_wider_dtype(on_ranks):
    def program(x):
        wide = {"op_dtype": torch.float32}
        y = spmd.all_reduce(x.requires_grad_(), "a", dst=R, **wide, backward_options=wide)
        z = spmd.invariant_to_replicate(x, "a", backward_options=wide)
        return y, *torch.autograd.grad(z, x, x.detach())

    # In bfloat16, 256 + 1 is 256.
    xs = [torch.tensor([value], dtype=torch.bfloat16) for value in (256, 1, 1, 2)]
    ys, grads = on_ranks(program, {"a": 4}, xs)
    torch.testing.assert_close(ys, [torch.tensor([260.0])] * 4, rtol=0, atol=0)
    torch.testing.assert_close(grads, [torch.tensor([260.0]).bfloat16()] * 4, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64], ids=str)
def test_other_dtypes_travel_unchanged(on_ranks, dtype):
    def program(x):
        return spmd.all_gather(x, "a", src=S(1), dst=R), spmd.all_to_all(x, "a")

    xs = [(x % 3).to(dtype) for x in draw(V, [(4, 2)] * 4, 0)]
    torch.testing.assert_close(on_ranks(program, {"a": 4}, xs), [cat(1)(xs), restack(0, 0)(xs)])


def test_an_axis_of_one_rank(on_ranks):
    def program(x):
        total = spmd.all_reduce(x, "one", dst=R)
        assert total is not x
        return total, spmd.all_gather(x, "one", dst=R), spmd.reduce_scatter(x, "one", dst=S(0))

    xs = draw(V, [(2,)] * 4, 0)
    found = on_ranks(program, {"a": 4, "one": 1}, xs)
    torch.testing.assert_close(found, [xs, [x[None] for x in xs], xs])
