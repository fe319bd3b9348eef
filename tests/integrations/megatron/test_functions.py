"""The shipped rules, one Function at a time, on a fake group."""

import ast
import types
from pathlib import Path

import pytest
import torch

import spmd_types as spmd
from spmd_types import I, P, R, S, V, rules
from tests.helpers import refused

modes = pytest.mark.parametrize("local", [True, False], ids=["local", "global"])


def leaf(kind, *shape):
    return spmd.assert_type(torch.randn(shape or (4, 2, 8), requires_grad=True), {"tp": kind})


def type_of(x):
    axis = spmd.normalize_axis("tp")
    shard = spmd.types.partition_spec_get_shard(spmd.get_partition_spec(x), axis)
    return shard or spmd.get_axis_local_type(x, axis)


def run_backward(y):
    y.backward(spmd.assert_type(torch.randn(y.shape), {"tp": type_of(y).backward_type()}))


MAPPINGS = {
    "copy_to_tensor_model_parallel_region": (I, R, R),
    "reduce_from_tensor_model_parallel_region": (P, I, I),
    "scatter_to_tensor_model_parallel_region": (I, S(2), R),
    "gather_from_tensor_model_parallel_region": (S(2), I, S(0)),
    "scatter_to_sequence_parallel_region": (I, S(0), R),
    "gather_from_sequence_parallel_region": (S(0), R, P),
    "reduce_scatter_to_sequence_parallel_region": (P, S(0), R),
    "all_gather_last_dim_from_tensor_parallel_region": (S(2), R, I),
    "reduce_scatter_last_dim_to_tensor_parallel_region": (P, S(2), I),
}
"""What each takes, what it gives, and something that it must not take."""


@modes
@pytest.mark.parametrize("name", MAPPINGS)
def test_a_mapping_is_typed_and_its_backward_verified(core, tp, name, local):
    mapping, (src, dst, wrong) = getattr(core("tensor_parallel.mappings"), name), MAPPINGS[name]
    with spmd.typecheck(local=local, on_error="raise") as findings:
        y = mapping(leaf(src).clone())
        assert type_of(y) == dst
        run_backward(y)
        with pytest.raises(spmd.SpmdTypeError):
            mapping(leaf(wrong))
    assert not findings.summary.unverified


def test_global_mode_refuses_to_sum_shards(core, tp):
    with spmd.typecheck(local=False), refused("SPMD110"):
        core("tensor_parallel").reduce_from_tensor_model_parallel_region(leaf(S(0)).clone())


@modes
def test_all_to_all(core, tp, local):
    with spmd.typecheck(local=local):
        y = core("tensor_parallel").all_to_all(tp, leaf(S(0)))
        assert type_of(y) == (V if local else S(0))
        run_backward(y)
        with pytest.raises(spmd.SpmdTypeError):
            core("tensor_parallel").all_to_all(tp, leaf(P))


def test_a_shipped_rule_is_verified(core, tp, monkeypatch):
    copy = core("tensor_parallel.mappings")._CopyToModelParallelRegion
    monkeypatch.setattr(copy, "backward", staticmethod(lambda ctx, grad: (grad, None)))
    with spmd.typecheck(), refused("SPMD204", "_CopyToModelParallelRegion.backward"):
        run_backward(copy.apply(leaf(I), tp))


def test_a_users_rule_wins(core, tp, monkeypatch):
    copy = core("tensor_parallel.mappings")._CopyToModelParallelRegion
    own = staticmethod(lambda *, input_: rules.reinterpret(input_, tp, src=I, dst=V))
    monkeypatch.setattr(copy, "spmd_typecheck", own, raising=False)
    with spmd.typecheck():
        assert type_of(copy.apply(leaf(I), tp)) is V


@modes
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_linear_layers(core, tp, local, frozen, sequence_parallel):
    config = core("model_parallel_config").ModelParallelConfig(
        tensor_model_parallel_size=2,
        sequence_parallel=sequence_parallel,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    layers, common = core("tensor_parallel"), {"config": config, "init_method": None}
    up = layers.ColumnParallelLinear(8, 16, **common).requires_grad_(not frozen)
    down = layers.RowParallelLinear(
        16, 8, bias=True, input_is_parallel=True, skip_bias_add=False, **common
    ).requires_grad_(not frozen)
    with spmd.typecheck(local=local, on_error="raise") as findings:
        hidden = up(leaf(S(0) if sequence_parallel else I))[0]
        assert type_of(hidden) == (V if local else S(2))
        y = down(hidden)[0]
        assert type_of(y) == ((V if local else S(0)) if sequence_parallel else I)
        run_backward(y)
        assert [type_of(p) for p in (up.weight, up.bias, down.weight)] == [S(0), S(0), S(1)]
        assert type_of(down.bias) is (R if sequence_parallel else I)
        with pytest.raises(spmd.SpmdTypeError):
            up(leaf(R))
    assert not findings.summary.unverified


@modes
def test_cross_entropy_needs_the_same_labels_on_every_rank(core, tp, local):
    loss = core("tensor_parallel").vocab_parallel_cross_entropy
    with spmd.typecheck(local=local):
        labels = [spmd.assert_type(torch.randint(16, (4, 2)), {"tp": t}) for t in (R, S(0))]
        assert type_of(loss(leaf(S(2)).clone(), labels[0])) is I
        with pytest.raises(spmd.SpmdTypeError):
            loss(leaf(S(2)).clone(), labels[1])


def test_calls_that_megatron_gets_wrong_are_refused(core, tp):
    """test_real_ranks.py shows that it does."""
    layers = core("tensor_parallel")
    with spmd.typecheck():
        with refused("SPMD302", "smooths labels"):
            layers.vocab_parallel_cross_entropy(leaf(S(2)).clone(), torch.ones(4, 2).long(), 0.1)
        with refused("SPMD402", "not contiguous"):
            layers.reduce_from_tensor_model_parallel_region(leaf(P).clone().transpose(0, 1))


def test_an_auxiliary_loss_that_every_rank_would_count_is_refused(core, tp, monkeypatch):
    scaler = core("transformer.moe.moe_utils").MoEAuxLossAutoScaler
    monkeypatch.setattr(scaler, "main_loss_backward_scale", None)
    with spmd.typecheck():
        run_backward(scaler.apply(leaf(V), leaf(V).sum()))
        with refused("SPMD204", "aux_loss"):
            run_backward(scaler.apply(leaf(V), leaf(R).sum()))


@pytest.mark.parametrize("keep_graph", [True, False])
def test_a_viewless_tensor_keeps_its_type(core, tp, keep_graph):
    with spmd.typecheck(local=False):
        y = core("utils").make_viewless_tensor(leaf(S(0)).transpose(0, 1), True, keep_graph)
        assert type_of(y * 2) == S(1)


@pytest.mark.parametrize("keeps_output", [True, False])
def test_a_checkpointed_block_is_checked(core, tp, keeps_output):
    random = core("tensor_parallel.random")

    def run(weight):
        def block(x):
            return (x * weight).tanh()

        if keeps_output:
            y = random.checkpoint(block, False, leaf(V)).exp()
        else:
            checkpoint = random.CheckpointWithoutOutput(fp8=None)
            y = checkpoint.checkpoint(block, leaf(V)).sin()
            checkpoint.discard_output_and_register_recompute(y)
        run_backward(y)
        return type_of(weight.grad)

    with spmd.typecheck():
        assert run(leaf(R, 8)) is P
        with pytest.raises(spmd.SpmdTypeError, match="which is I"):
            run(leaf(I, 8))


def test_a_fused_activation_refuses_a_pending_sum(core, tp):
    gelu = core("fusions.fused_bias_gelu").bias_gelu_impl
    with spmd.typecheck(local=False):
        assert type_of(gelu(leaf(S(2)), leaf(S(0), 8))) == S(2)
        with refused("SPMD103"):
            gelu(leaf(P), leaf(R, 8))


def test_tokens_from_a_fused_exchange_vary(core, tp, monkeypatch):
    exchange = core("transformer.moe.fused_a2a")
    deep_ep = types.SimpleNamespace(combine=lambda x, **_: (torch.empty(x.shape), None, None))
    monkeypatch.setattr(exchange, "get_buffer", lambda *_: deep_ep)
    with spmd.typecheck():
        assert type_of(exchange.FusedCombine.apply(leaf(R, 4, 8), tp, None)[0]) is V
        with pytest.raises(spmd.SpmdTypeError):
            exchange.FusedCombine.apply(leaf(P, 4, 8), tp, None)


def test_every_function_of_the_layers_has_a_rule(core):
    from spmd_types._checker.autograd.function_rules import _shipped_rules

    with spmd.typecheck():
        root, found = Path(core("utils").__file__).parent, []
    for folder in ("tensor_parallel", "transformer/moe", "fusions"):
        for file in (root / folder).glob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ClassDef) and "torch.autograd.Function" in map(
                    ast.unparse, node.bases
                ):
                    module = f"megatron.core.{folder.replace('/', '.')}.{file.stem}"
                    found.append(f"{module}.{node.name}")
    assert len(found) > 30
    assert [name for name in found if name not in _shipped_rules] == []
