"""Inference in this process: each rank is traced in turn, on a fake process group."""

import gc
import linecache
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from spmd_types._checker.context import Checking
from spmd_types._infer.recording.observer import Tracer
from spmd_types._infer.solving.axes import Axes
from spmd_types._infer.solving.conclusion import infer
from spmd_types._runtime.mesh.fake import fake_process_group
from tests.verify.steps import DP


def traced(step, args, mesh, rank):
    _clear_sharding_prop_cache()  # It holds the meshes of the last rank.
    tracer = Tracer(rank, despite_types=True)
    with fake_process_group(rank, math.prod(mesh.values())), torch.random.fork_rng(devices=[]):
        torch.manual_seed(1000 + rank)
        checking = Checking("permissive", on_error="collect", observers=lambda: [tracer])
        with checking:
            made = init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))
            groups = list(map(dist.get_process_group_ranks, made.get_all_groups()))
            step(made, *args)
    trace = tracer.result()
    assert trace.obstacle is None, trace.obstacle
    trace.group_names = dict(zip(map(tuple, groups), mesh, strict=True))
    return trace, groups


def inferred(step, *args, mesh=DP):
    gc.freeze()  # Names are searched for on the heap, which is large under pytest.
    try:
        first, groups = traced(step, args, mesh, 0)
        axes = Axes(first, groups, math.prod(mesh.values()))
        others = {r: traced(step, args, mesh, r)[0] for r in axes.ranks_to_replay() if r}
    finally:
        gc.unfreeze()
    return infer({0: first, **others}, axes)


def named(result, standing):
    return {each.name for each in result.parameters if each.standing.name == standing}


def shown(result):
    doubts = {each.doubt for each in result.parameters}
    return "\n".join(map(str, [*result.diagnostics, *doubts]))


def passes(step, *args, hints=(), **options):
    result = inferred(step, *args, **options)
    assert [each.code for each in result.diagnostics] == [f"SPMD{n}" for n in hints], shown(result)
    assert 0 < len(named(result, "VERIFIED")) == len(result.parameters), shown(result)
    return result


def finds(code, step, *args, says="", at="", wrong=None, **options):
    result = inferred(step, *args, **options)
    assert [each.code for each in result.diagnostics] == [f"SPMD{code}"], shown(result)
    found = result.diagnostics[0]
    assert says in " ".join([found.message, *found.notes, found.help]), shown(result)
    assert at in linecache.getline(found.location.file, found.location.line), shown(result)
    if wrong is not None:
        assert named(result, "WRONG") == set(wrong.split()), shown(result)
    return result


def doubts(step, *args, says, unknown, **options):
    result = inferred(step, *args, **options)
    assert not result.diagnostics and says in shown(result), shown(result)
    assert named(result, "UNKNOWN") == set(unknown.split()), shown(result)
