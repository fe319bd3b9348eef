"""Triton's kernels under `verify` and `check`."""

import importlib.util
import types

import pytest

from spmd_types._script.stubs.kernels.stores import written_parameters

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

TRAINING = """
import os, sys, torch, torch.distributed as dist, triton, triton.language as tl
from torch import nn

@triton.jit
def put(to, values):
    tl.store(to, values)

@triton.autotune([triton.Config({}, num_warps=count) for count in (1, 2)], key=[])
@triton.jit
def center(source, target, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(source + at)
    put(target + at, row - tl.sum(row, 0) / WIDTH)

def centered(x):
    y = torch.empty_like(x)
    center[(len(x),)](x.contiguous(), y, WIDTH=4)
    return y

class Center(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: centered(x))
    backward = staticmethod(lambda ctx, grad: centered(grad))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bare, self.wrapped, self.head = (nn.Linear(4, 4, bias=False) for _ in range(3))

    def forward(self, x):
        hidden = self.bare(x)
        return self.head(Center.apply(self.wrapped(x)) + hidden + centered(hidden))

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
device = triton.runtime.driver.active.get_active_torch_device()
model = nn.parallel.DistributedDataParallel(Model().to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(dist.get_rank())
x = torch.randn(2, 4, device=device)
if "values" in sys.argv:
    torch.testing.assert_close(centered(x), x - x.mean(1, keepdim=True))
model(x).square().sum().backward()
optimizer.step()
"""


@needs_triton
def test_only_what_is_behind_a_bare_launch_is_unknown(cli):
    arguments = ("verify", "--nproc", 2, "--format", "json", "train.py", "values")
    ran = cli(*arguments, files={"train.py": TRAINING})
    standings = {each["name"]: each["standing"] for each in ran.summary["trained_parameters"]}
    assert ran.codes == ["SPMD706"], ran.err
    assert standings == {
        "bare.weight": "unknown",
        "wrapped.weight": "verified",
        "head.weight": "verified",
    }


@needs_triton
def test_check_skips_kernels_and_says_where(cli):
    arguments = ("check", "--world-size", 2, "--format", "json", "train.py")
    ran = cli(*arguments, files={"train.py": TRAINING})
    assert ran.status == 0, ran.err + ran.out
    (skipped,) = [each for each in ran.summary["unverified"] if "`center`" in each["reason"]]
    assert "center[" in TRAINING.splitlines()[skipped["line"] - 1]


tl = types.SimpleNamespace()


def gathers(out, table, indices, unused):
    rows = tl.load(indices)
    to, source = out + rows, table + rows
    tl.store(to, tl.load(source).to(unused.dtype.element_ty))


def accumulates(totals, blocks, source):
    tl.atomic_add(totals, tl.load(source))
    block = tl.make_tensor_descriptor(blocks)
    block.store([0], source.load([0]))


helper = types.SimpleNamespace(fn=gathers)


def delegates(a, b, c):
    helper(b, a, indices=c, unused=a)


@pytest.mark.parametrize(
    ("kernel", "written"),
    [(gathers, {"out"}), (accumulates, {"totals", "blocks"}), (delegates, {"b"})],
)
def test_stores_are_traced_to_parameters(kernel, written):
    assert written_parameters(kernel) == written
