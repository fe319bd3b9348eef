"""A recipe for `torchtitan.train`: the Llama 3 debug model with tensor and sequence parallelism.

Any ranks beyond two go to FSDP. `--checked` turns on torchtitan's own `spmd_typechecking`. With
--fault the norms' weights are declared Invariant, so their gradients are never summed.
"""
# ruff: noqa: E402

import dataclasses
import sys
import tempfile

import torch
import torch.distributed.fsdp
import torch.distributed.pipelining

TOKENS = 32


def fit_older_torch():
    """torchtitan 0.4.0 wants torch 2.15, for things that this recipe does not use."""
    for name in ("PipelineStageInfo", "analyze_pipeline_activation_liveness"):
        vars(torch.distributed.pipelining).setdefault(name, None)
    import torchtitan.distributed.fsdp as sharding

    policy = torch.distributed.fsdp.MixedPrecisionPolicy
    known = {field.name for field in dataclasses.fields(policy)}
    sharding.MixedPrecisionPolicy = lambda **kw: policy(**{k: kw[k] for k in kw.keys() & known})


fit_older_torch()

from torchtitan.components import loss, optim
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models import llama3
from torchtitan.models.common import decoder_sharding
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None


class RandomTokens(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, **_):
        self.generator = torch.Generator().manual_seed(dp_rank)

    def __iter__(self):
        while True:
            ids = torch.randint(1000, (TOKENS + 1,), generator=self.generator)
            yield TokenizedTrainingMicrobatch(
                input=ids[:TOKENS].clone(),
                labels=ids[1:].clone(),
                positions=torch.arange(TOKENS),
                padding_mask=torch.full((TOKENS,), False),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.full((1,), TOKENS),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def clean(checked=False):
    layout = ParallelismConfig(tensor_parallel_degree=2, enable_sequence_parallel=True)
    model = llama3.build_model_config(
        "debugmodel", seq_len=TOKENS, attn_backend="varlen", parallelism=layout
    )
    if checked:
        model.local_compile_regions = []
    adamw = optim.AdamW.Config(pattern=".*", lr=1e-3)
    return Trainer.Config(
        model=model,
        parallelism=layout,
        tokenizer=NoTokenizer.Config(),
        dataloader=RandomTokens.Config(max_num_documents=1),
        loss=loss.CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(optimizers=[adamw]),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(
            steps=3,
            max_context_length=TOKENS,
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            disable_cuda_graphs=True,
            mixed_precision_param="bfloat16",
        ),
        debug=DebugConfig(seed=0, spmd_typechecking=checked, enable_structured_logging=False),
        metrics=MetricsProcessor.Config(log_freq=1),
        checkpointer=None,
        hf_assets_path=".",
        dump_folder=tempfile.mkdtemp(),
    )


def faulty(checked=False):
    config = clean(checked)
    invariant = decoder_sharding.dense_param_placement(tp=decoder_sharding.spmd.I)
    config.model.layers[1].ffn_norm.sharding_config.state_shardings["weight"] = invariant
    return config


def clean_checked():
    return clean(checked=True)


def faulty_checked():
    return faulty(checked=True)


if __name__ == "__main__":
    from torchtitan.train import main

    recipe = "faulty" if "--fault" in sys.argv else "clean"
    recipe += "_checked" if "--checked" in sys.argv else ""
    sys.argv[1:] = ["--module", "__main__", "--config", recipe]
    main()
