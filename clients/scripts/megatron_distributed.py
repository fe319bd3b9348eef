"""A megatron-core GPT with its DDP, its schedule and its distributed optimizer, which clips.

Two ranks are tensor-parallel, and any more are data-parallel. With --fault the schedule is given no
`finalize_model_grads`, so nothing reduces the gradients over the data-parallel ranks.
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()
VOCAB, LENGTH, BATCH = 64, 8, 2

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(2)
torch.manual_seed(0)
model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=1,
    hidden_size=32,
    num_attention_heads=4,
    tensor_model_parallel_size=2,
    init_method_std=0.2,
    hidden_dropout=0.0,
    finalize_model_grads_func=None if args.fault else finalize_model_grads,
)
model = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, LENGTH).cuda()
buffers = DistributedDataParallelConfig(use_distributed_optimizer=True)
model = DistributedDataParallel(config, buffers, model)
settings = OptimizerConfig(lr=1e-2, clip_grad=1.0, use_distributed_optimizer=True)
optimizer = get_megatron_optimizer(settings, [model])

data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
positions = torch.arange(LENGTH, device="cuda").repeat(BATCH, 1)
future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)


def forward_step(_, model):
    tokens, labels = torch.randint(VOCAB, (2, BATCH, LENGTH), generator=data).cuda()
    return model(tokens, positions, future, labels=labels), lambda losses: (losses.mean(), {})


for _ in range(3):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    optimizer.step()
dist.destroy_process_group()
