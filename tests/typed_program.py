"""Ordinary uses of the public names, for mypy. Each `type: ignore` is a mistake that it finds."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import assert_type

import spmd_types as spmd
from spmd_types import I, P, R, S, V, rules, testing
from spmd_types.checker import SpmdTypeMode
from spmd_types.rulecheck import rulecheck
from spmd_types.types import shard_types_to_partition_spec

MIXED = {"dp": R, "tp": S(0)}
BY_NAME = {"*.weight": MIXED, "*.bias": I}


def blocks(on_error: bool) -> None:
    with spmd.typecheck(on_error="collect", audit=spmd.Audit(every=2)) as findings:
        assert_type(findings.errors, list[spmd.Diagnostic])
        assert_type(findings.summary.ops_checked, int)
        print(findings.warnings)  # type: ignore[attr-defined]
    with spmd.typecheck("permissive", audit=True, profile=Path("profile.json")) as nothing:
        assert_type(nothing, None)
    with spmd.typecheck(on_error="warn" if on_error else None) as perhaps:
        print(perhaps and perhaps.errors)
    with SpmdTypeMode() as mode, spmd.no_typecheck(), spmd.local():
        assert_type(mode, SpmdTypeMode)


@spmd.typecheck(local=False)
@spmd.local_map(in_types=(MIXED, None), out_types={"tp": P})
def scale(x: Tensor, by: float) -> Tensor:
    return x * by


@spmd.typecheck
@spmd.no_typecheck(out_types=({"tp": V}, spmd.PartitionSpec("tp")))
def unchecked(x: Tensor) -> Tensor:
    return x


def annotations(x: Tensor, mesh: DeviceMesh) -> None:
    group = mesh.get_group("tp")
    assert_type(scale(unchecked(x), 2), Tensor)
    assert_type(spmd.assert_type(x, MIXED), Tensor)
    assert_type(spmd.assert_type([x], {group: R, "dp": S(0)}), list[Tensor])
    spmd.assert_type(x, V, spmd.PartitionSpec("dp", None))
    spmd.assert_type(x, spmd.SpmdType({"dp": R}))
    spmd.assert_type(x, "R")  # type: ignore[arg-type]
    spmd.assert_type_like(x, x, {group: R, "dp": V})
    assert_type(spmd.annotate(nn.Linear(2, 2), BY_NAME), nn.Linear)
    assert_type(spmd.reinterpret_no_grad(x, group, dst=I), Tensor)
    spmd.all_reduce(x, "tp", dst=R, backward_options={"op_dtype": torch.float32})
    shards = {"tp": S(0)}
    shard_types_to_partition_spec(shards, 2)
    assert_type(spmd.MeshAxis(spmd.MeshAxis.of(group).layout).size(), int)
    assert_type(spmd.TensorSharding("dp", None)[0], spmd.DimSharding)


def scalars(x: Tensor, share: spmd.Scalar) -> None:
    count = spmd.Scalar(3, {"dp": V})
    assert_type(count.value, int)
    assert_type(x / (count + 1), Tensor)
    assert_type(share * x, Tensor)
    assert_type(count > 2, bool)
    scalars(x * -count, count)
    print(float(2 * count / share))


class Double(torch.autograd.Function):
    @staticmethod
    def spmd_typecheck(outputs: Tensor, *, x: Tensor) -> None:
        rules.output(outputs, rules.einsum("...->...", x))


@spmd.register_decomposition(Double)
def double(x: Tensor) -> Tensor:
    return 2 * x


def step(mesh: DeviceMesh, size: int, bias: bool = True) -> Tensor:
    return torch.ones(size)


def checks(x: Tensor) -> None:
    rulecheck(Double, (x,), {"x": MIXED}, mesh={"dp": 2, "tp": 2})
    spmd.register_op_rule(torch.ops.mine.double, "i->i")
    assert_type(testing.run(step, 4, mesh={"dp": 2}), list[Tensor])
    assert_type(testing.run(lambda mesh: mesh.size(), mesh={"dp": 2}), list[int])
    testing.run(step, "four", mesh={"dp": 2})  # type: ignore[arg-type]
    testing.assert_matches_reference(step, 4, False, mesh={"dp": 2})
