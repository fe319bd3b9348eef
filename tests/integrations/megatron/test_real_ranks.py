"""What the checker says of Megatron, against the numbers on two gloo ranks."""

import sys
import warnings

import pytest
import torch

from spmd_types.testing import RankPool
from tests.helpers import ROOT

CLIENTS = str(ROOT / "clients")


@pytest.fixture(scope="module")
def on_ranks():
    """Ranks of its own, since importing Megatron changes a process."""

    def in_megatron(mesh, function, *args):
        sys.path.insert(0, CLIENTS)
        warnings.simplefilter("ignore")
        import megatron_gpt
        from megatron.core import parallel_state

        with megatron_gpt.on_cpu():
            try:
                return function(megatron_gpt, *args)
            finally:
                parallel_state.destroy_model_parallel()

    with RankPool(2) as pool:
        yield lambda *call: pool.run(in_megatron, *call, mesh={"world": 2}, timeout=300)


def train(gpt, flags):
    step = gpt.build(gpt.parse(["--layers", "1", *flags.split()]))
    losses = [step()["loss"] for _ in range(2)]
    return losses, {name: p.detach().tolist() for name, p in step.model.named_parameters()}


MOE = "--experts 4 --ep 2 --etp 1 --dispatcher alltoall"


@pytest.mark.parametrize("model", ["", MOE], ids=["dense", "moe"])
def test_checking_changes_no_number_and_the_fault_does(on_ranks, model):
    norm = "module.decoder.final_layernorm.weight"
    plain = on_ranks(train, f"--sp {model} --check off")
    assert on_ranks(train, f"--sp {model} --check global") == plain
    assert plain[0][1][norm] == plain[1][1][norm]
    faulty = on_ranks(train, f"--sp {model} --check off --fault no-norm-sum")
    assert faulty[0][1][norm] != faulty[1][1][norm]
    assert faulty[0][0] != plain[0][0]


def test_experts_that_are_replicated_over_tp_do_drift_apart(on_ranks):
    weight = "module.decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight"

    def initial(gpt, flags):
        return gpt.build(gpt.parse(flags.split())).model.get_parameter(weight).tolist()

    flags = "--sp --experts 4 --etp 1 --check off"
    before, after = on_ranks(initial, flags), on_ranks(train, flags)
    assert before[0] == before[1]
    assert after[0][1][weight] != after[1][1][weight]


def test_the_calls_that_are_refused_do_go_wrong(on_ranks):
    def compute(gpt):
        from megatron.core import parallel_state, tensor_parallel

        parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
        logits = torch.linspace(0, 3, 8)[None].chunk(2, 1)[torch.distributed.get_rank()].clone()
        loss = tensor_parallel.vocab_parallel_cross_entropy(logits, torch.tensor([1]), 0.1)
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(torch.ones(2, 3).t())
        return loss.item(), total.max().item()

    (first_loss, total), (second_loss, _) = on_ranks(compute)
    assert abs(first_loss - second_loss) > 0.1
    assert total == 1
