"""Two ranks that need only one GPU. Arguments: `torch` or `triton`, and then perhaps `fault`."""

import sys

import torch
import torch.distributed as dist
from torch import nn

if "triton" in sys.argv:
    import triton
    import triton.language as tl

    @triton.jit
    def _double(source, target, COUNT: tl.constexpr):
        at = tl.arange(0, COUNT)
        tl.store(target + at, 2 * tl.load(source + at))

    def doubled(x):
        y = torch.empty_like(x)
        _double[(1,)](x.contiguous(), y, COUNT=x.numel())
        return y

else:

    def doubled(x):
        return 2 * x


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: doubled(x))
    backward = staticmethod(lambda ctx, grad: doubled(grad))


dist.init_process_group("gloo")
torch.manual_seed(0)
first, last = model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
torch.manual_seed(1 + dist.get_rank())
for _ in range(2):
    with torch.autocast("cuda", torch.float16):
        loss = last(Double.apply(first(torch.randn(4, 8, device="cuda"))).tanh()).square().sum()
    loss.backward()
    for parameter in model.parameters():
        if not (parameter is last.bias and "fault" in sys.argv):
            dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
