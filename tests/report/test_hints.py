"""Wasted communication, and what only looks like it."""

import pytest
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import I, P, R, S, V, assert_type


def tensor(kind):
    return assert_type(torch.randn(8, 8), {"dp": R, "tp": kind})


def total():
    return spmd.all_reduce(tensor(P), "tp", src=P, dst=R)


def shard(x, axis="tp", dim=0):
    return spmd.convert(x, axis, src=R, dst=S(dim))


def gather(x, dim=0):
    return spmd.all_gather(x, "tp", src=S(dim), dst=R)


def raw_gather(x, mesh):
    dist.all_gather([torch.empty_like(x) for _ in range(2)], x, group=mesh.get_group("tp"))


def raw_total(mesh, kind=P, op=dist.ReduceOp.SUM):
    x = tensor(kind)
    dist.all_reduce(x, op, group=mesh.get_group("tp"))
    return x


def also_read_whole(mesh):
    x = total()
    return shard(x), x.sum()


def read_whole_on_another_call(mesh):
    return shard(total()), total().sum()


def sharded_in_two_ways(mesh):
    x = total()
    return shard(x), shard(x, dim=1)


CASES = {
    "sum, then shard": (lambda mesh: shard(total()), ["SPMD801"]),
    "raw sum, then shard": (lambda mesh: shard(raw_total(mesh)), ["SPMD801"]),
    "a view between": (lambda mesh: shard(total().view(4, 16)), ["SPMD801"]),
    "redistribute": (lambda m: spmd.redistribute(total(), "tp", src=R, dst=S(1)), ["SPMD801"]),
    "an op between": (lambda mesh: shard(total().relu()), []),
    "another axis": (lambda mesh: shard(total(), "dp"), []),
    "a maximum": (lambda mesh: shard(raw_total(mesh, V, dist.ReduceOp.MAX)), []),
    "also read whole": (also_read_whole, []),
    "read whole on another call": (read_whole_on_another_call, []),
    "sharded in two ways": (sharded_in_two_ways, []),
    "gather of R": (lambda mesh: raw_gather(tensor(R), mesh), ["SPMD802"]),
    "gather of I": (lambda mesh: raw_gather(tensor(I), mesh), ["SPMD802"]),
    "gather of a sum": (lambda mesh: raw_gather(total(), mesh), ["SPMD802"]),
    "shard, then gather": (lambda mesh: gather(shard(tensor(R))), ["SPMD802"]),
    "gather of V": (lambda mesh: raw_gather(tensor(V), mesh), []),
    "gather of a count": (lambda mesh: raw_gather(torch.tensor([3]), mesh), []),
    "gather of zeros": (lambda mesh: raw_gather(torch.zeros(3), mesh), []),
    "gather of no type": (lambda mesh: raw_gather(torch.randn(3), mesh), []),
    "gather of a range": (lambda mesh: raw_gather(torch.arange(3) + dist.get_rank(), mesh), []),
    "work on the shard": (lambda mesh: gather(shard(tensor(R)).relu_()), []),
    "gather on another dim": (lambda mesh: gather(shard(tensor(R)), dim=1), []),
}


@pytest.mark.parametrize("case", CASES)
def test_hints(report_of, case):
    body, codes = CASES[case]
    assert report_of(body, dp=2, tp=2).codes == codes


def test_a_hint_points_at_the_all_reduce_and_says_what_to_write(report_of):
    (hint,) = report_of(lambda mesh: shard(total(), dim=1), dp=2, tp=2).data["diagnostics"]
    assert (hint["severity"], hint["line"]) == ("hint", total.__code__.co_firstlineno + 1)
    assert 'reduce_scatter(x, "tp", src=P, dst=S(1))' in hint["help"]
    assert f"test_hints.py:{shard.__code__.co_firstlineno + 1}" in hint["notes"][0]
