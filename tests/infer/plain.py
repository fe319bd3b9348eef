"""What the examples use of `spmd_types`, as people write it by hand, with plain Functions."""

import contextlib
import fnmatch
from typing import NamedTuple

import torch
import torch.distributed as dist

P, R, V = "PRV"
_meshes = []


class S(NamedTuple):
    dim: int


def stripped(source):
    source = source.replace("import spmd_types as", "import plain as")
    return source.replace("from spmd_types ", "from plain ")


def _group(group):
    return _meshes[-1].get_group(group) if isinstance(group, str) else group


def _gathered(x, group, dim):
    x = x.movedim(dim, 0).contiguous()
    whole = x.new_empty(group.size() * len(x), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x, group=group)
    return whole.movedim(0, dim)


def _scattered(x, group, dim):
    x = x.movedim(dim, 0).contiguous()
    own = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter_tensor(own, x, group=group)
    return own.movedim(0, dim)


def _exchanged(x, group, joined, cut):
    parts = torch.stack(x.chunk(group.size(), cut))
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return torch.cat(list(received), joined)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, dim):
        ctx.how = group, dim
        return _gathered(x, group, dim)

    @staticmethod
    def backward(ctx, grad):
        return _scattered(grad, *ctx.how), None, None


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, dim):
        ctx.how = group, dim
        return _scattered(x, group, dim)

    @staticmethod
    def backward(ctx, grad):
        return _gathered(grad, *ctx.how), None, None


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, joined, cut):
        ctx.how = group, cut, joined
        return _exchanged(x, group, joined, cut)

    @staticmethod
    def backward(ctx, grad):
        return _exchanged(grad, *ctx.how), None, None, None


def all_gather(x, group, src, dst, **options):
    return Gather.apply(x, _group(group), src.dim)


def reduce_scatter(x, group, src, dst):
    return Scatter.apply(x, _group(group), dst.dim)


def all_to_all(x, group, src, dst):
    return Exchange.apply(x, _group(group), src.dim, dst.dim)


def all_reduce(x, group, dst):
    dist.all_reduce(x := x.clone(), group=_group(group))
    return x


def convert(x, group, src, dst):
    return x.chunk(group.size(), dst.dim)[group.rank()]


def assert_type(x, types):
    return x


def annotate(model, layout):
    for name, parameter in model.named_parameters():
        kinds = [each["tp"] for pattern, each in layout.items() if fnmatch.fnmatch(name, pattern)]
        parameter.is_shard = isinstance(kinds[-1], S)
    return model


def maybe_get_axis_local_type(parameter, axis):
    return V if parameter.is_shard else R


def set_current_mesh(mesh):
    _meshes.append(mesh)
    return contextlib.nullcontext()


def typecheck(**options):
    return contextlib.nullcontext()


no_typecheck = typecheck
