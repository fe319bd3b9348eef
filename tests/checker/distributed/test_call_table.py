"""The table of distributed calls, held against the installed torch."""

import inspect
import re
import subprocess
import sys
from types import FunctionType

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as dist_nn
import torch.distributed.tensor
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import TorchDispatchMode

import spmd_types as spmd
from spmd_types import P, V
from spmd_types._checker.distributed.intercept import methods_that_take_tensors
from spmd_types._core.distributed_calls import (
    MOVE_NO_TENSOR_DATA,
    NAMESPACES,
    SPELLINGS,
    Api,
    Kind,
)
from spmd_types._torch.c10d import parse_call
from spmd_types.testing import fake_mesh

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

OPERATORS = {
    schema.name: schema
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith(NAMESPACES) and not schema.name.startswith("c10d_functional::")
}
MODULES = {Api.PYTHON: distributed_c10d, Api.FUNCTIONAL: funcol, Api.DIFFERENTIABLE: dist_nn}
NAMES_OF_ROLES = {
    "input": r"input\w*|tensors?|self|obj|object_list|scatter_(object_input_)?list",
    "output": r"out\w*|tensors?|\w+_list|gather_tensor",
    "inout": r"tensors?|inputs?",
    "group": r"group|process_group|group_name",
    "op": r"op|reduce_op|reduceOp",
    "rank": r"root_rank|src|dst|group_src|group_dst|peer_list",
    "global_rank": r"src|dst",
    "tag": r"tag|tag_list",
    "input_splits": "input_split_sizes",
    "output_splits": "output_split_sizes",
    "directions": "op_list",
    "_": r"\w+",
}
needs_gather_single = pytest.mark.skipif(
    not hasattr(dist, "gather_single"), reason="torch 2.14 added it"
)


def test_every_operator_has_a_row_or_moves_no_data():
    assert {"c10d::allreduce_", "_c10d_functional::all_reduce"} <= set(OPERATORS)
    assert set(OPERATORS) - set(SPELLINGS) - MOVE_NO_TENSOR_DATA == set()


def test_every_public_function_that_takes_tensors_has_a_row():
    taking_tensors = {
        name
        for name, func in vars(distributed_c10d).items()
        if type(func) is FunctionType and func.__module__ == distributed_c10d.__name__
        if not name.startswith("_")
        if re.search(r"[Tt]ensor|\binput|\boutput|P2POp", str(inspect.signature(func)))
    }
    assert {"all_reduce", "all_to_all_single", "batch_isend_irecv"} <= taking_tensors
    assert {name for name in taking_tensors if Api.PYTHON.value + name not in SPELLINGS} == set()


def test_every_method_that_takes_tensors_has_a_row():
    methods = set(methods_that_take_tensors())
    assert {"allreduce", "_allgather_base", "recv"} <= methods
    # A window is memory that other ranks write to at any time, so it stays unverified.
    assert {name for name in methods if Api.METHOD.value + name not in SPELLINGS} <= {"new_window"}


def _parameters(name, spelling):
    if name in OPERATORS:
        return [argument.name for argument in OPERATORS[name].arguments]
    func = getattr(MODULES.get(spelling.api), spelling.name, None)
    return func and list(inspect.signature(func).parameters)


@pytest.mark.parametrize("name", [n for n, each in SPELLINGS.items() if _parameters(n, each)])
def test_roles_fit_the_real_parameters(name):
    roles, parameters = SPELLINGS[name].roles, _parameters(name, SPELLINGS[name])
    assert len(roles) <= len(parameters)
    for role, parameter in zip(roles, parameters, strict=False):
        assert re.fullmatch(NAMES_OF_ROLES.get(role, role), parameter), role


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.reductions = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if call := parse_call(func, args, kwargs or {}):
            self.calls.append(call)
            self.reductions.append(call.reduction)
        return func(*args, **kwargs or {})


@pytest.fixture
def group():
    """Ranks 0 and 2, so that a rank in the group differs from the one in the world."""
    with fake_mesh(dp=2, tp=2) as mesh:
        yield mesh.get_group("dp")


def same(found, *wanted):
    return list(map(id, found)) == list(map(id, wanted))


def both_ways(group, func, *args, **kwargs):
    """The call as it is written, and as the dispatcher gets it."""
    with Tape() as tape:
        func(*args, group=group, **kwargs)
    (dispatched,) = tape.calls
    return parse_call(func, args, {"group": group, **kwargs}), dispatched


def test_reading_collectives(group):
    x, whole = torch.ones(4), torch.ones(8)
    for call in both_ways(group, dist.reduce, x, 2, dist.ReduceOp.MAX):
        assert (call.kind, call.root, call.peer, call.tag) == (Kind.REDUCE, 1, None, None)
        assert call.reduction == ("max", None) and call.group is group and call.itemwise
        assert same(call.inputs, x) and same(call.outputs, x) and call.in_place
    for call in both_ways(group, dist.all_gather_into_tensor, whole, x):
        assert (call.kind, call.root, call.reduction) == (Kind.ALL_GATHER, None, None)
        assert same(call.inputs, x) and same(call.outputs, whole) and not call.itemwise
    for call in both_ways(group, dist.broadcast, x, group_src=1):
        assert (call.kind, call.root) == (Kind.BROADCAST, 1)
    for call in both_ways(group, dist.all_to_all_single, whole, x, [3, 5], [3, 1]):
        assert (call.output_splits, call.input_splits) == ([3, 5], [3, 1])


def test_reading_transfers(group):
    x = torch.ones(4)
    for call in both_ways(group, dist.send, x, 2, tag=7):
        assert (call.kind, call.peer, call.tag, call.root) == (Kind.SEND, 1, 7, None)
        assert same(call.inputs, x) and not call.outputs and not call.returns_output
    for call in both_ways(group, dist.irecv, x):
        assert (call.kind, call.peer, call.tag) == (Kind.RECV, None, 0)
        assert same(call.outputs, x) and not call.inputs


def test_reading_a_batch_of_transfers(group):
    if "_c10d_functional::batch_p2p_ops" not in OPERATORS:
        pytest.skip("this torch has no such operator")
    x, y = torch.ones(4), torch.ones(4)
    arguments = ["isend", "irecv"], [1, 1], [5, 6], [x, y], group.group_name
    call = parse_call(torch.ops._c10d_functional.batch_p2p_ops.default, arguments, {})
    send, recv = call.transfers
    assert same(call.outputs, y) and same(send.inputs, x) and same(recv.outputs, y)
    assert [(t.kind, t.peer, t.tag) for t in (send, recv)] == [("send", 1, 5), ("recv", 1, 6)]


def test_reading_functional_operators(group):
    x = torch.ones(4, 4)
    with Tape() as tape:
        funcol.reduce_scatter_tensor(x, "avg", 0, group).wait()
        torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, group.group_name)
    scatter, exchange = tape.calls
    assert (scatter.kind, scatter.reduction.name) == (Kind.REDUCE_SCATTER, "avg")
    assert (exchange.kind, exchange.dims) == (Kind.ALL_TO_ALL, (0, 1))
    for call in tape.calls:
        assert call.group is group and same(call.inputs, x) and call.returns_output


def test_the_factor_of_a_premultiplied_sum(group):
    x, op = torch.ones(4), dist._make_nccl_premul_sum(0.25)
    assert parse_call(dist.all_reduce, (x, op, group), {}).reduction == ("premul_sum", 0.25)
    with spmd.typecheck(), spmd.no_typecheck(), Tape() as tape:
        dist.all_reduce(x, op, group)
        dist.reduce_scatter_tensor(torch.ones(2), x, dist._make_nccl_premul_sum(0.5), group)
        dist.all_reduce(x, group=group)
    assert tape.reductions == [("premul_sum", 0.25), ("premul_sum", 0.5), ("sum", None)]


def test_a_call_with_no_row_is_unverified(tp):
    with spmd.typecheck(on_error="raise") as findings:
        x = spmd.assert_type(torch.randn(4), {"tp": P})
        total = torch.ops.c10d_functional.all_reduce(x, "sum", "", [0, 1], 2)
        total = torch.ops.c10d_functional.wait_tensor(total)
        assert spmd.maybe_get_axis_local_type(total, "tp") is None
    reasons = [each.reason for each in findings.summary.unverified]
    assert reasons == ["`c10d_functional::all_reduce` may communicate, and has no rule"]


def test_a_function_with_no_row_makes_its_buffer_unknown(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        """
from spmd_types._core.distributed_calls import SPELLINGS
del SPELLINGS["torch.distributed.all_to_all_single"]
del SPELLINGS["torch.distributed.ProcessGroup.recv"]
import torch, torch.distributed as dist, spmd_types as spmd
from spmd_types.testing import fake_mesh
with fake_mesh(tp=2), spmd.typecheck(on_error="raise") as findings:
    x, y, z = (spmd.assert_type(torch.ones(4), {"tp": spmd.R}) for _ in range(3))
    part = y[:2]
    dist.all_to_all_single(y, x)
    dist.group.WORLD.recv([z], 1, 0)
    print([spmd.maybe_get_axis_local_type(each * 2, "tp") for each in (y, part, z)])
print(*(each.reason for each in findings.summary.unverified), sep="\\n")
"""
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == [
        "[None, None, None]",
        "`all_to_all_single` may communicate, and has no rule",
        "`recv` may communicate, and has no rule",
    ], done.stderr


def test_changing_the_sharded_dim_forgets_the_old_one(tp, checking_globally):
    x = spmd.assert_type(torch.randn(4, 4), {"tp": spmd.S(0)})
    y = torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, tp.group_name)
    assert spmd.get_axis_local_type(y, "tp") is V and spmd.get_partition_spec(y) is None


@needs_gather_single
@pytest.mark.parametrize("name", ["gather_single", "gather_into_tensor"])
def test_only_the_root_gets_a_gathered_tensor(cli, name):
    script = f"""
import torch, torch.distributed as dist, spmd_types as spmd
mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
weight = spmd.assert_type(torch.nn.Parameter(torch.zeros(8)), {{"dp": spmd.R}})
x, out = spmd.assert_type(torch.randn(4), {{"dp": spmd.V}}), torch.ones(8)
dist.{name}(x, out if dist.get_rank() == 0 else None, dst=0)
with torch.no_grad():
    weight.add_(out)
"""
    ran = cli("check", "--world-size", 2, "--format", "json", "a.py", files={"a.py": script})
    assert ran.codes == ["SPMD107"], ran.err
