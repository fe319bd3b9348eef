"""Whole steps of a GPTModel, with Megatron's DDP, optimizers and schedules, on a fake group."""

import pytest
import torch

import spmd_types as spmd
from spmd_types import I, R, S, V
from tests.helpers import refused


@pytest.fixture
def build(gpt, world):
    """The step leaves checking to its caller."""

    def build(flags, **config):
        args = gpt.parse(["--layers", "1", *flags.split(), "--check", "off"])
        world(args.tp * args.dp)
        return gpt.build(args, **config)

    return build


def gaps(findings):
    return [gap.reason for gap in findings.summary.unverified]


def train(model):
    tokens = torch.randint(8, (2, 8))
    model(tokens, tokens, torch.ones(1, 1, 8, 8).bool(), labels=tokens).mean().backward()


MOE = "--sp --dp 2 --experts 4"
BIASED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["mlp", "core_attn"]}
CORRECT = [
    ("", {}),
    ("--tp 4 --rope --check global", {"num_query_groups": 2}),
    ("--recompute --check global", {"distribute_saved_activations": True}),
    ("--sp --dp 2 --gated --microbatches 2 --overlap --check global", {"qk_layernorm": True}),
    ("--sp", SELECTIVE | {"add_bias_linear": False}),
    ("--sp --dp 2 --optimizer distributed", {}),
    ("--dp 2 --optimizer megatron", {"bf16": True, "params_dtype": torch.bfloat16}),
    (f"{MOE} --ep 2 --dispatcher alltoall --recompute", {}),
    (
        f"{MOE} --ep 4 --etp 1 --optimizer distributed --check global",
        {"moe_shared_expert_intermediate_size": 8},
    ),
    (f"{MOE} --check global", BIASED),
]


@pytest.mark.parametrize(("flags", "config"), CORRECT, ids=[flags for flags, _ in CORRECT])
def test_a_correct_step_passes_with_nothing_unverified(build, flags, config):
    step = build(flags, **config)
    train(step.model)  # It leaves untyped tensors in caches and buffers.
    with spmd.typecheck(local="--check global" not in flags, on_error="raise") as findings:
        step()
    assert gaps(findings) == []
    assert findings.summary.ops_checked > 100
    verdict = findings.summary.parameters
    assert verdict.verified == verdict.trained == len([*step.model.parameters()]), verdict.warning()


@pytest.mark.parametrize(
    ("flags", "code", "names"),
    [
        ("--sp --fault no-norm-sum", "SPMD201", "layernorm.weight.*`tp`"),
        ("--sp --fault no-norm-sum --optimizer distributed --dp 2", "SPMD201", "`tp`"),
        ("--sp --fault no-norm-sum --experts 4 --optimizer megatron", "SPMD201", "router"),
        ("--sp --fault unmarked-norm", "SPMD102", "final_layernorm.weight"),
        ("--dp 2 --fault no-finalize --fused", "SPMD201", "`dp`"),
        ("--sp --experts 4 --etp 1", "SPMD201", "local_experts.0.linear_fc1.weight"),
    ],
)
def test_a_fault_is_named(build, flags, code, names):
    step = build(flags)
    with spmd.typecheck(), refused(code, names):
        step()


def test_a_recomputed_mlp_that_returns_its_bias_is_named(build):
    step = build("", **SELECTIVE)
    with spmd.typecheck(), refused("SPMD402", "linear_fc2.bias"):
        step()


@pytest.mark.parametrize(("optimizer", "group"), [("megatron", "data"), ("distributed", "model")])
def test_a_norm_that_leaves_out_some_shards_is_refused(build, core, monkeypatch, optimizer, group):
    step = build(f"--dp 2 --optimizer {optimizer}")
    narrow = getattr(core("parallel_state"), f"get_{group}_parallel_group")
    for cls in ("optimizer.MegatronOptimizer", "distrib_optimizer.DistributedOptimizer"):
        target = f"megatron.core.optimizer.{cls}.get_grad_stats_parallel_group"
        monkeypatch.setattr(target, lambda _: narrow())
    with spmd.typecheck(), refused("SPMD107", "`tp`" if group == "data" else "`dp`"):
        step()


def test_a_sharded_update_must_be_gathered(build, monkeypatch):
    step = build("--dp 2 --optimizer distributed")
    monkeypatch.setattr(step.model, "start_param_sync", lambda *args, **kwargs: None)
    with spmd.typecheck(), refused("SPMD107", "does not gather"):
        step()


def test_a_fused_weight_gradient_is_reported_as_unverified(build):
    step = build("--sp --dp 2 --fused --gated")
    with spmd.typecheck(on_error="raise") as findings:
        step()
        weight = step.model.module.decoder.layers[0].mlp.linear_fc1.weight
        spmd.assert_type(weight.main_grad, {"dp": R, "tp": S(0)})
    (gap,) = gaps(findings)
    assert "returns a gradient of unknown type" in gap


def test_meshes_and_parameter_types_come_from_megatron(build, core):
    model, state = build(f"{MOE} --ep 2 --etp 1").model, core("parallel_state")
    with spmd.typecheck():
        assert list(spmd.current_mesh_all_names()) == ["dp", "cp", "tp"]
        train(model)
    assert spmd.current_mesh() is None
    dp, tp, edp, ep = (
        spmd.MeshAxis.of(getattr(state, f"get_{name}_parallel_group")())
        for name in ("data", "tensor_model", "expert_data", "expert_model")
    )
    layer = model.module.decoder.layers[0]
    assert spmd.get_local_type(layer.input_layernorm.weight) == {dp: R, tp: R}
    assert spmd.get_local_type(model.module.embedding.position_embeddings.weight) == {dp: R, tp: I}
    assert spmd.get_partition_spec(layer.self_attention.linear_proj.weight) == (None, tp)
    expert = layer.mlp.experts.local_experts[0].linear_fc1.weight
    assert spmd.get_local_type(expert) == {edp: R, ep: V}


def test_the_mesh_appears_when_megatron_is_initialised_in_the_block(core, world):
    world(4)
    with spmd.typecheck():
        assert spmd.current_mesh() is None
        core("parallel_state").initialize_model_parallel(2, create_gloo_process_groups=False)
        assert list(spmd.current_mesh_names()) == ["dp", "tp"]
        core("parallel_state").destroy_model_parallel()
        assert spmd.current_mesh() is None


def test_the_users_mesh_and_annotations_win(build, core):
    model = build("--sp --dp 2").model
    tp = spmd.MeshAxis.of(core("parallel_state").get_tensor_model_parallel_group())
    with spmd.set_current_mesh({"model": tp}), spmd.typecheck():
        spmd.assert_type(model.module.decoder.final_layernorm.bias, {"model": I})
        with refused("SPMD102", "final_layernorm.bias.*`model`"):
            train(model)


def test_a_gradient_that_is_summed_again_is_refused(build, core):
    model = build("--dp 2", calculate_per_token_loss=True).model
    with spmd.typecheck():
        model.zero_grad_buffer()
        train(model)
        model.finish_grad_sync()
        train(model)
        with refused("SPMD206", "main_grad"):
            model.finish_grad_sync()


def test_gradients_reduced_between_blocks_are_unverified(build, core):
    model = build("--sp --dp 2").model
    optimizer = core("optimizer").get_megatron_optimizer(
        core("optimizer").OptimizerConfig(lr=0.1), [model], use_gloo_process_groups=False
    )
    with spmd.typecheck():
        train(model)
    core("distributed").finalize_model_grads([model])
    with spmd.typecheck(on_error="raise") as findings:
        optimizer.step()
    assert any("out of sight" in gap for gap in gaps(findings))


@pytest.mark.parametrize("rank", [0, 7], ids=["first stage", "last stage"])
def test_a_pipeline_schedule(core, gpt, world, rank, monkeypatch):
    world(8, rank)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    core("parallel_state").initialize_model_parallel(2, 2, create_gloo_process_groups=False)
    args = gpt.parse(["--sp", "--optimizer", "megatron"])
    config = gpt.make_config(
        args,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        calculate_per_token_loss=True,
        finalize_model_grads_func=core("distributed").finalize_model_grads,
    )
    model = gpt.make_model(args, config, pre_process=rank == 0, post_process=rank == 7)
    update = gpt.make_update(args, model)

    def forward_step(data, model):
        tokens, mask = torch.randint(8, (2, 8)), torch.rand(2, 8)
        spmd.assert_type(mask, {"dp": V, "tp": R})
        losses = model(tokens, tokens, torch.ones(1, 1, 8, 8).bool(), labels=tokens)
        return losses, lambda losses: ((losses * mask).sum(), mask.sum().int(), {})

    with spmd.typecheck(strict_mode="strict", on_error="raise") as findings:
        model.zero_grad_buffer()
        core("pipeline_parallel").get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=[model],
            num_microbatches=2,
            seq_length=8,
            micro_batch_size=2,
        )
        update()
        for parameter in model.parameters():
            assert spmd.get_axis_local_type(parameter.main_grad, "dp") is R
    assert findings.summary.ops_unverified == 0


@pytest.mark.parametrize("is_bound_early", [False, True])
def test_checking_some_steps_of_a_chained_optimizer(build, own_optimizers, is_bound_early):
    """A `step` that was bound before checking began hides its end, so checking stays longer."""
    flags, checked = f"{MOE} --ep 2 --dispatcher alltoall --optimizer distributed", []
    step = build(flags) if is_bound_early else None
    with spmd.typecheck("permissive", on_error="raise", every=4) as findings:
        step = step or build(flags)
        for _ in range(6):
            checked.append(spmd.is_type_checking())
            step()
    verdict = findings.summary.parameters
    assert checked == [True, is_bound_early, False, True, is_bound_early, False]
    assert findings.summary.checked_steps == (1, 4)
    assert not findings.diagnostics and verdict.verified == verdict.trained > 0
