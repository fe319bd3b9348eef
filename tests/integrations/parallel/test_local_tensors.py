"""What a program does with the local tensors of DTensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd_types as spmd
from spmd_types.testing import fake_mesh
from tests.helpers import refused


@pytest.mark.parametrize(("dim", "code"), [(0, None), (1, "SPMD202")])
def test_a_rank_may_have_the_loss_of_its_rows_but_not_of_its_columns(dim, code):
    with fake_mesh(tp=2) as mesh:
        weight = nn.Parameter(DTensor.from_local(torch.randn(4, 4), mesh, [Shard(dim)]))
        with spmd.typecheck(), refused(code):
            (weight * 2).to_local().square().sum().backward()


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x @ self.adapter.to_local()


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_replicated_dtensor_beside_fsdp_has_a_gradient_to_sum(is_summed):
    with fake_mesh(dp=2) as mesh:
        model = fully_shard(Adapted(4, 4), mesh=mesh)
        model.adapter = nn.Parameter(DTensor.from_local(torch.randn(4, 4), mesh, [Replicate()]))
        optimizer = torch.optim.SGD([model.adapter])
        with spmd.typecheck(), refused(None if is_summed else "SPMD201"):
            for _ in range(2):
                model(spmd.assert_type(torch.randn(2, 4), spmd.V)).sum().backward()
                if is_summed:
                    dist.all_reduce(gradient := model.adapter.grad.to_local())
                    gradient /= 2
                optimizer.step()
                optimizer.zero_grad()
