"""Short ways to make typed tensors and to read their types."""

import torch

import spmd_types as spmd


def typed(kind, *shape, grad=False, **more):
    """A random tensor that is `kind` on `tp`."""
    with spmd.no_typecheck():
        tensor = torch.randn(shape or (4, 4)).requires_grad_(grad)
    return spmd.assert_type(tensor, {"tp": kind, **more})


def parameter(kind, *shape, **more):
    with spmd.no_typecheck():
        tensor = torch.nn.Parameter(torch.randn(shape or (4, 4)))
    return spmd.assert_type(tensor, {"tp": kind, **more})


def on_tp(tensor):
    """The type on `tp`, as `S(d)` if the spec has it."""
    shard = spmd.types.partition_spec_get_shard(spmd.get_partition_spec(tensor), "tp")
    return shard or spmd.maybe_get_axis_local_type(tensor, "tp")


def total(x):
    """A loss: the sum of a varying tensor over all ranks."""
    return spmd.reinterpret(x.sum(), "tp", src=spmd.V, dst=spmd.P)
