"""The example transformer, audited and beside its reference. benchmarks/audit.py runs it longer."""

import pytest
import torch

import spmd_types as spmd
from examples import transformer
from spmd_types.testing import assert_matches_reference, run

DP_TP = {"dp": 2, "tp": 2}


def bits(model, losses):
    return [parameter.detach().cpu().numpy().tobytes() for parameter in model.parameters()], losses


@pytest.mark.parametrize("audit", [True, spmd.Audit(thorough=True, tolerance=1e-6)])
def test_an_audit_raises_no_alarm_and_changes_no_bit(audit, backend):
    def compare(mesh):
        plain = bits(*transformer.train(mesh, 3))
        with spmd.typecheck(local=False, audit=audit):
            trained = transformer.train(mesh, 3)
        return bits(*trained) == plain

    assert run(compare, mesh=DP_TP, backend=backend) == [True] * 4


def test_a_forgotten_reduction_is_seen_even_where_checking_is_paused():
    def train(mesh):
        with spmd.typecheck(audit=True), spmd.no_typecheck():
            transformer.train(mesh, 2, forget="layers.1.mlp_norm.weight")

    with pytest.raises(spmd.SpmdTypeError) as caught:
        run(train, mesh=DP_TP)
    assert caught.value.diagnostic.message == (
        "`layers.1.mlp_norm.weight` is R on `tp`, but differs between its ranks after update 1"
    )


def test_it_matches_its_one_process_form():
    def step(mesh):
        config = transformer.Config(batch=4 // mesh["dp"].size())
        model = transformer.build(config, mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return transformer.train_step(model, optimizer, mesh, *transformer.batch(config, mesh, 0))

    assert assert_matches_reference(step, mesh=DP_TP) is None
