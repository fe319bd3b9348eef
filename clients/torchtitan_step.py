"""Run training steps of an unmodified torchtitan 0.4.0 debug model on CPU.

Uses whichever spmd_types is importable. Exit code: 0 passed, 1 SpmdTypeError,
2 any other failure. run.py has the results wanted.
"""

import contextlib
import importlib
import linecache
import os
import sys
import tempfile
import time
import types

sys.dont_write_bytecode = True

import _harness  # noqa: E402

MODELS = {
    "llama3": ("llama3", "debugmodel"),
    "qwen3": ("qwen3", "debugmodel"),
    "qwen3_moe": ("qwen3", "debugmodel_moe"),
    "deepseek_v3": ("deepseek_v3", "debugmodel"),
}


def parse(arguments=None):
    parser = _harness.common_parser(__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="llama3")
    add("--tp", type=int, default=2)
    add("--dp", type=int, default=2, help="FSDP shard degree")
    add("--dp-replicate", type=int, default=1)
    add("--cp", type=int, default=1)
    add("--ep", type=int, default=1, help="MoE models need ep >= tp")
    add("--no-sp", action="store_true", help="turn sequence parallelism off")
    add(
        "--attn",
        choices=["varlen", "flex"],
        default="varlen",
        help="with --cp, varlen means Ulysses and flex means all-gathered K/V",
    )
    add("--remat", choices=["none", "default", "full"], default="default")
    add("--loss", choices=["chunked", "plain"], default="chunked")
    add("--tokens", type=int, default=64, help="per data-parallel rank")
    add("--fault", choices=["norm-weight", "skip-reduce", "double-reduce"])
    args = parser.parse_args(arguments)
    if args.fault and args.tp == 1:
        parser.error("--fault needs --tp > 1")
    return args


class Overlay:
    """Stands in for a module, replacing a few of its attributes."""

    def __init__(self, module, **replaced):
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def adapt_to_cpu():
    """Fill in what torchtitan expects from a GPU and from a torch nightly."""
    import torch
    import torch.distributed.fsdp as fsdp
    import torch.distributed.pipelining as pipelining
    from torch.nn.attention import flex_attention as flex
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    # Imported by torchtitan but used only with pipeline parallelism.
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        if not hasattr(pipelining, name):
            setattr(pipelining, name, None)

    os.environ["LOCAL_RANK"] = "0"
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = Overlay(
        torch.cpu,
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=1 << 34),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    # torchtitan sets this itself only when it creates the process group.
    torch.autograd.set_multithreading_enabled(False)

    import torchtitan.distributed.fsdp as titan_fsdp
    from torchtitan.models.common.attention import attention

    if not hasattr(fsdp.MixedPrecisionPolicy, "param_dtype_override_fn"):

        def policy(*, param_dtype_override_fn=None, **kwargs):
            # Every parameter is float32 here, so there is nothing to override.
            return fsdp.MixedPrecisionPolicy(**kwargs)

        titan_fsdp.MixedPrecisionPolicy = policy

    # torchtitan calls both kernels under no_typecheck and declares their output types.
    def varlen_kernel(q, k, v, offsets, *_, scale=None, **__):
        index = torch.arange(q.shape[0])
        document = torch.bucketize(index, offsets.long(), right=True)
        mask = (document[:, None] == document) & (index[:, None] >= index)
        heads_first = (t.float().transpose(0, 1) for t in (q, k, v))
        return sdpa(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1).contiguous()

    def flex_kernel(q, k, v, *, block_mask, scale, **_):
        zero = torch.tensor(0)
        mask = block_mask.mask_mod(
            zero, zero, torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        )
        return sdpa(q, k, v, mask, scale=scale, enable_gqa=True), flex.AuxOutput()

    attention._varlen_attn = varlen_kernel
    attention.FlexInnerAttention._compiled_flex_attn = flex_kernel
    attention._compiled_create_block_mask = flex.create_block_mask


def set_checking(args):
    """--check global --scope forward is torchtitan as shipped; this arranges the rest."""
    from torchtitan import training_engine
    from torchtitan.components import loss
    from torchtitan.distributed import ParallelismContext

    import spmd_types as spmd

    if args.check == "local":
        activate = ParallelismContext.activate_spmd

        @contextlib.contextmanager
        def activate_local(self, *, typechecking=False):
            with (
                activate(self),
                _harness.checker(args) if typechecking else contextlib.nullcontext(),
            ):
                yield

        ParallelismContext.activate_spmd = activate_local

    if args.scope != "forward":

        def no_typecheck_except_around_backward():
            caller = sys._getframe(1)
            guarded = linecache.getline(caller.f_code.co_filename, caller.f_lineno + 1)
            return contextlib.nullcontext() if ".backward()" in guarded else spmd.no_typecheck()

        training_engine.spmd = loss.spmd = Overlay(
            spmd, no_typecheck=no_typecheck_except_around_backward
        )


def model_config(args, parallelism):
    from torchtitan.config.transform import ContextParallelTransform, transform_model_config_
    from torchtitan.models.common import attention
    from torchtitan.models.common.attention import cp_attention, cp_mla
    from torchtitan.models.common.decoder_sharding import dense_param_placement

    import spmd_types as spmd

    package, flavor = MODELS[args.model]
    config = importlib.import_module(f"torchtitan.models.{package}").build_model_config(
        flavor, parallelism=parallelism, seq_len=args.tokens, attn_backend=args.attn
    )
    config.local_compile_regions = []
    for _, flex, _, _ in config.traverse(attention.FlexInnerAttention.Config):
        flex.block_size = 8
    if args.cp > 1:
        mla = (
            cp_mla.AllGatherKVMLAFlexAttention
            if args.attn == "flex"
            else cp_mla.UlyssesMLAAttention
        )
        config = transform_model_config_(
            config,
            [
                ContextParallelTransform(
                    inner_attention_map={
                        attention.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
                        attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
                        attention.MLAAttention: mla,
                    }
                )
            ],
        )
    if args.fault == "norm-weight":
        # The declaration that is right for the other sequence-parallel setting.
        wrong = dense_param_placement(tp=spmd.R if args.no_sp else spmd.I)
        config.layers[1].ffn_norm.sharding_config.state_shardings["weight"] = wrong
    return config


def inject_runtime_fault(args, engine):
    import torch
    from torchtitan.models.common.linear import linear

    import spmd_types as spmd

    tp = engine.parallelism_context.get_mesh("tp").get_group()

    if args.fault == "skip-reduce":
        # Row-parallel layers hand on their partial sums, in the right shape.
        def redistribute(x, group, *, src, dst, **options):
            if src is not spmd.P:
                return spmd.redistribute(x, group, src=src, dst=dst, **options)
            with spmd.local():
                return x if args.no_sp else x.chunk(tp.size())[tp.rank()].clone()

        linear.spmd = Overlay(spmd, redistribute=redistribute)

    if args.fault == "double-reduce":
        # A function that claims to be local sums a gradient that is summed again later.
        @spmd.register_local_autograd_function
        class SumsGradient(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                grad = grad.clone()
                torch.distributed.all_reduce(grad, group=tp)
                return grad

        head = engine.model_parts[0].lm_head
        forward = head.forward
        head.forward = lambda x: forward(SumsGradient.apply(x))


def build(args):
    adapt_to_cpu()
    set_checking(args)

    import torch
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
    from torchtitan.config.configs import DebugConfig, TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import activation_remat
    from torchtitan.training_engine import TrainingEngine

    parallelism = ParallelismConfig(
        data_parallel_replicate_degree=args.dp_replicate,
        data_parallel_shard_degree=args.dp,
        tensor_parallel_degree=args.tp,
        context_parallel_degree=args.cp,
        expert_parallel_degree=args.ep,
        enable_sequence_parallel=not args.no_sp,
    )
    model = model_config(args, parallelism)
    loss = CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)
    config = TrainingEngine.Config(
        parallelism=parallelism,
        loss=ChunkedLossWrapper.Config(loss_fn=loss) if args.loss == "chunked" else loss,
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=8e-4)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, decay_ratio=0.0),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=args.tokens,
            max_context_length=args.tokens,
            steps=args.steps,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        activation_remat={
            "none": None,
            "default": activation_remat.DefaultActivationRematConfig(),
            "full": activation_remat.FullActivationRematConfig(),
        }[args.remat],
        debug=DebugConfig(
            seed=0,
            distinct_seed_mesh_axes=["dp_shard"],
            spmd_typechecking=args.check != "off",
            enable_structured_logging=False,
        ),
    )
    with tempfile.TemporaryDirectory() as folder:
        engine = TrainingEngine(
            config, model_config=model, max_num_documents=None, output_dir=folder
        )
        engine.initialize(hf_assets_path=None)
    if args.backend == "gloo":  # gloo has no pre-multiplied sum
        for module in engine.model_parts[0].modules():
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.set_force_sum_reduction_for_comms(True)
    if args.fault:
        inject_runtime_fault(args, engine)

    context = engine.parallelism_context
    dp_rank = context.get_mesh("dp").get_local_rank() if context.dp_enabled else 0
    text = torch.randint(
        model.vocab_size, (args.tokens + 1,), generator=torch.Generator().manual_seed(dp_rank)
    )
    total_tokens = args.tokens * args.dp * args.dp_replicate

    def step():
        batch = TokenizedTrainingMicrobatch(
            input=text[:-1].clone(),
            labels=text[1:].clone(),
            positions=torch.arange(args.tokens) % (args.tokens // 2),  # two packed documents
            padding_mask=torch.zeros(args.tokens, dtype=torch.bool),
            loss_token_counts=torch.tensor(args.tokens),
            routing_token_counts=torch.tensor([args.tokens]),
        )
        start = time.process_time()
        result = engine.forward_backward(
            microbatch_groups=[[batch]],
            global_loss_token_counts=torch.tensor(total_tokens),
            global_routing_token_counts=torch.tensor([total_tokens]),
        )
        seconds = time.process_time() - start
        if args.scope == "step" and args.check != "off":
            from spmd_types.checker import typecheck

            # The engine accumulates its loss outside the checker, so it arrives with no type.
            with context.activate_spmd(typechecking=True), typecheck(strict_mode="permissive"):
                grad_norm = engine.optim_step()
        else:
            grad_norm = engine.optim_step()
        return {
            "local_loss": result.loss.item(),
            "grad_norm": grad_norm.item(),
            "fwd_bwd_cpu_s": seconds,
        }

    return step


if __name__ == "__main__":
    args = parse()
    sys.exit(_harness.launch(args, args.dp_replicate * args.dp * args.cp * args.tp, build))
