"""`spmd-types check` on a Megatron script that is written for GPUs, and has no annotations."""

import json
import subprocess
import sys

SCRIPT = """
import torch
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(2)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=1, hidden_size=32, num_attention_heads=4, tensor_model_parallel_size=2
)
model = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), 64, 8).cuda()
model = distributed.DistributedDataParallel(
    config, distributed.DistributedDataParallelConfig(), model
)
adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=0.1), [model])
tokens = torch.randint(8, (2, 8), device="cuda")

model(tokens, tokens, None, labels=tokens).mean().backward()
distributed.finalize_model_grads([model])
adam.step()

model.zero_grad_buffer()
model(tokens, tokens, None, labels=tokens).mean().backward()
adam.step()
"""


def test_only_the_step_that_is_not_finalised_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["check", "--world-size", "8", "--format", "json", tmp_path / "train.py"]
    done = subprocess.run(
        [sys.executable, "-m", "spmd_types", *command], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)["diagnostics"]
    last_line = SCRIPT.count("\n")
    assert {(d["code"], d["line"]) for d in found} == {("SPMD201", last_line)}
