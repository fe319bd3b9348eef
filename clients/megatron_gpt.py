"""Train a tiny GPTModel from megatron-core 0.16.1's local layer spec, with its DDP, on CPU.

The checker is told nothing: no rules, no mesh and no types. megatron_cpu.py stands in for CUDA.
Exit code: 0 passed, 1 SpmdTypeError, 2 any other failure.
"""

import contextlib
import importlib
import sys
from unittest import mock

sys.dont_write_bytecode = True

import _harness  # noqa: E402
import torch  # noqa: E402
from megatron_cpu import on_cpu  # noqa: E402

VOCAB, WIDTH, HEADS, SEQ, BATCH = 64, 32, 4, 8, 2


def parse(arguments=None):
    parser = _harness.common_parser(__doc__)
    parser.set_defaults(check="local", scope="step", steps=2)
    add = parser.add_argument
    add("--tp", type=int, default=2)
    add("--dp", type=int, default=1)
    add("--sp", action="store_true", help="sequence parallelism")
    add("--layers", type=int, default=2)
    add("--experts", type=int)
    add("--ep", type=int, default=1)
    add("--etp", type=int, help="the experts' tensor parallelism; by default --tp")
    add("--dispatcher", choices=["allgather", "alltoall"], default="allgather")
    add("--gated", action="store_true", help="SwiGLU")
    add("--rope", action="store_true")
    add("--recompute", action="store_true")
    add("--fused", action="store_true", help="fused activations, loss and weight gradients")
    add("--overlap", action="store_true", help="reduce gradients during backward")
    add("--microbatches", type=int, default=1)
    add("--optimizer", choices=["torch", "megatron", "distributed"], default="torch")
    add("--fault", choices=["no-norm-sum", "unmarked-norm", "no-finalize"])
    return parser.parse_args(arguments)


def make_config(args, **overrides):
    from megatron.core.transformer import TransformerConfig

    options = {
        "num_layers": args.layers,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "use_cpu_initialization": True,
        "init_method_std": 0.2,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": args.tp,
        "sequence_parallel": args.sp,
        "gradient_accumulation_fusion": args.fused,
        "bias_activation_fusion": args.fused,
        "bias_dropout_fusion": args.fused,
        "cross_entropy_loss_fusion": args.fused,
    }
    if args.gated:
        options.update(gated_linear_unit=True, activation_func=torch.nn.functional.silu)
    if args.recompute:
        options.update(
            recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
        )
    if args.experts:
        options.update(
            num_moe_experts=args.experts,
            expert_model_parallel_size=args.ep,
            expert_tensor_parallel_size=args.etp,
            moe_token_dispatcher_type=args.dispatcher,
            moe_aux_loss_coeff=0.01,
            moe_z_loss_coeff=0.001,
            add_bias_linear=False,
        )
    return TransformerConfig(**options | overrides)


def make_model(args, config, **stage):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.manual_seed(0)
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=args.experts, qk_layernorm=config.qk_layernorm),
        vocab_size=VOCAB,
        max_sequence_length=SEQ,
        position_embedding_type="rope" if args.rope else "learned_absolute",
        share_embeddings_and_output_weights=True,
        **stage,
    ).to(config.params_dtype)
    if args.fault == "unmarked-norm":
        model.decoder.final_layernorm.weight.sequence_parallel = False
    buffers = DistributedDataParallelConfig(
        use_distributed_optimizer=args.optimizer == "distributed",
        overlap_grad_reduce=args.overlap,
        bucket_size=4096,
    )
    return DistributedDataParallel(config, buffers, model)


def make_update(args, model):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    if args.optimizer != "torch":
        config = OptimizerConfig(
            lr=1e-2,
            use_distributed_optimizer=args.optimizer == "distributed",
            bf16=model.config.bf16,
        )
        return get_megatron_optimizer(config, [model], use_gloo_process_groups=False).step
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def update():
        for parameter in model.parameters():
            parameter.grad = parameter.main_grad
        optimizer.step()
        optimizer.zero_grad()

    return update


def finalize(args, model):
    module = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    if args.fault == "no-norm-sum":
        with mock.patch.object(module, "_allreduce_non_tensor_model_parallel_grads"):
            module.finalize_model_grads([model])
    elif args.fault != "no-finalize":
        module.finalize_model_grads([model])


def build(args, **overrides):
    """The step function, whose attribute `model` is the model. Call both under `on_cpu()`."""
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(
        args.tp,
        expert_model_parallel_size=args.ep,
        expert_tensor_parallel_size=args.etp,
        create_gloo_process_groups=False,
    )
    model = make_model(args, make_config(args, **overrides))
    update = make_update(args, model)
    data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    batches = torch.randint(VOCAB, (args.microbatches, 2, BATCH, SEQ), generator=data)
    batches = [(tokens.clone(), labels.clone()) for tokens, labels in batches]
    positions = torch.arange(SEQ).repeat(BATCH, 1)
    future = torch.ones(1, 1, SEQ, SEQ, dtype=torch.bool).triu(1)

    def step():
        with contextlib.ExitStack() as checking:
            checking.enter_context(_harness.checker(args))
            model.zero_grad_buffer()
            for left, (tokens, labels) in reversed(list(enumerate(batches))):
                with model.no_sync() if left else contextlib.nullcontext():
                    loss = model(tokens, positions, future, labels=labels).mean()
                    if args.scope == "forward":
                        checking.close()
                    loss.backward()
            if args.scope == "backward":
                checking.close()
            finalize(args, model)
            update()
        with torch._C.DisableTorchFunction():  # This rank's own numbers, whatever their types.
            gradients = [parameter.main_grad.flatten() for parameter in model.parameters()]
            return {"loss": loss.item(), "grad_norm": torch.cat(gradients).norm().item()}

    step.model = model
    return step


if __name__ == "__main__":
    args = parse()
    with contextlib.ExitStack() as stand_ins:

        def build_on_cpu(args):
            stand_ins.enter_context(on_cpu())
            return build(args)

        sys.exit(_harness.launch(args, args.tp * args.dp, build_on_cpu))
