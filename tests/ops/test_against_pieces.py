"""Rules whose cases OpInfo has few of, compared with what the pieces really hold."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import spmd_types as spmd
from spmd_types import P, R, S
from spmd_types.testing import fake_mesh

AXES = ("dp", "tp")
SHAPES = st.lists(st.sampled_from([1, 1, 2, 3, 4]), min_size=1, max_size=4)


def piece(whole, spec, ranks):
    for dim, entry in enumerate(spec):
        for axis in entry:
            whole = whole.chunk(2, dim)[ranks[axis]]
    return whole.contiguous()


def numbered(local_shape, spec):
    shape = [size * 2 ** len(entry) for size, entry in zip(local_shape, spec, strict=True)]
    return torch.arange(math.prod(shape), dtype=torch.float64).view(shape)


@st.composite
def sharded_shapes(draw):
    shape = draw(SHAPES)
    spec = [() for _ in shape]
    for axis in draw(st.permutations(AXES))[: draw(st.integers(1, 2))]:
        spec[draw(st.integers(0, len(shape) - 1))] += (axis,)
    return shape, spec


def checked_spec(function, local, spec):
    """The spec of the result, by the names of its axes, or None if the call is refused."""
    types = {axis: spmd.V if any(axis in entry for entry in spec) else R for axis in AXES}
    names = {axis: name for name, axis in spmd.current_mesh_names().items()}
    with spmd.typecheck(local=False):
        spmd.assert_type(local, types, spmd.PartitionSpec(*(entry or None for entry in spec)))
        try:
            entries = spmd.get_partition_spec(function(local))
        except spmd.SpmdTypeError:
            return None
    nested = [entry if isinstance(entry, tuple) else (entry,) * bool(entry) for entry in entries]
    return [tuple(names[axis] for axis in entry) for entry in nested]


def compare(function, shape, spec, on_whole):
    whole = numbered(shape, spec)
    found = checked_spec(function, piece(whole, spec, dict.fromkeys(AXES, 0)), spec)
    assume(found is not None)
    for coordinates in itertools.product(range(2), repeat=2):
        ranks = dict(zip(AXES, coordinates, strict=True))
        local = function(piece(whole, spec, ranks))
        expected = on_whole(whole, numbered(local.shape, found).shape)
        assert torch.equal(local, piece(expected, found, ranks))


@st.composite
def sizes_for(draw, count):
    sizes = []
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([d for d in range(1, count + 1) if count % d == 0])))
        count //= sizes[-1]
    sizes.append(count)
    if draw(st.booleans()):
        sizes[draw(st.integers(0, len(sizes) - 1))] = -1
    return sizes


def test_an_accepted_reshape_gives_the_pieces_of_the_reshaped_whole():
    @settings(max_examples=200)
    @given(sharded_shapes(), st.data())
    def check(sharded, data):
        sizes = data.draw(sizes_for(math.prod(sharded[0])))
        compare(lambda x: x.reshape(sizes), *sharded, torch.reshape)

    with fake_mesh(dp=2, tp=2):
        check()


def test_an_accepted_index_gives_the_pieces_of_the_indexed_whole():
    items = [slice(None)] * 4 + [slice(1, None), 0, None, ..., True, [0, 0], [[0], [0], [0]]]

    @settings(max_examples=200)
    @given(sharded_shapes(), st.lists(st.sampled_from(items), min_size=1, max_size=4).map(tuple))
    def check(sharded, index):
        try:
            assume(torch.zeros(sharded[0])[index].numel())
        except IndexError:
            assume(False)
        compare(lambda x: x[index], *sharded, lambda whole, shape: whole[index])

    with fake_mesh(dp=2, tp=2):
        check()


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [(R, S(2), S(1)), (S(1), S(1), P), (S(0), R, None), (R, S(0), None)],
)
def test_grouped_matmul(tp, typed, type_on, left, right, expected):
    tokens, experts = torch.randn(16, 16), torch.randn(2, 16, 16)
    offsets = torch.tensor([4, 16], dtype=torch.int32)

    wholes = ((tokens, left), (experts, right))
    pieces = [
        [t if typ is R else t.chunk(2, typ.dim)[rank].contiguous() for t, typ in wholes]
        for rank in (0, 1)
    ]

    if expected is None:
        with (
            spmd.typecheck(local=False),
            pytest.raises(spmd.SpmdTypeError, match="run the experts under"),
        ):
            a, b = map(typed, pieces[0], (left, right))
            F.grouped_mm(a, b, offs=typed(offsets, R)[: len(b)].clamp(max=len(a)))
        return
    results = [F.grouped_mm(*pieces[rank], offs=offsets) for rank in (0, 1)]
    joined = sum(results) if expected is P else torch.cat(results, expected.dim)
    torch.testing.assert_close(joined, F.grouped_mm(tokens, experts, offs=offsets))
    with spmd.typecheck(local=False):
        result = F.grouped_mm(*map(typed, pieces[0], (left, right)), offs=typed(offsets, R))
        assert type_on(result) == expected


def test_variable_length_attention(tp, typed, type_on):
    """On meta tensors, since PyTorch has no CPU kernel for it."""
    varlen_attn = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
    tokens = torch.empty(8, 2, 16, device="meta")
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    with spmd.typecheck(local=False):
        by_head, by_token, starts = typed(tokens, S(1)), typed(tokens, S(0)), typed(starts, R)
        assert type_on(varlen_attn(by_head, by_head, by_head, starts, starts, 4, 4)) == S(1)
        with pytest.raises(spmd.SpmdTypeError, match="packed sequences"):
            varlen_attn(by_token, by_token, by_token, starts, starts, 4, 4)


def test_scaled_matmul(tp, typed, type_on):
    rows = torch.empty(32, 16, dtype=torch.float8_e4m3fn, device="meta")
    scale = torch.empty((), device="meta")
    with spmd.typecheck(local=False):
        scale = typed(scale, R)
        for left, right, expected in [(S(0), R, S(0)), (S(1), S(1), P)]:
            a, b = typed(rows, left), typed(rows, right).t()
            assert type_on(torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float)) == expected
