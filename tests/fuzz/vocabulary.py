"""The functions that programs call, as a user would write them for the real library."""

import functools

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import spmd_types as spmd
from spmd_types import I, P, R, S, V
from tests.fuzz.program import AXES

_OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG, "max": dist.ReduceOp.MAX}
raw_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
raw_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def declare(tensor, kinds):
    types = {AXES[a].lower(): kind for a, kind in enumerate(kinds) if not isinstance(kind, S)}
    if len(types) == len(kinds):
        return spmd.assert_type(tensor, types)
    entries = (
        tuple(AXES[a].lower() for a, kind in enumerate(kinds) if kind == S(dim)) or None
        for dim in range(tensor.ndim)
    )
    return spmd.assert_type(tensor, types, spmd.PartitionSpec(*entries))


def data(shape, *kinds):
    return declare(torch.rand(shape, dtype=torch.float64), kinds)


def param(shape, *kinds):
    return declare(torch.nn.Parameter(torch.rand(shape, dtype=torch.float64)), kinds)


def raw_all_reduce(x, group, op):
    if op == "divide_and_sum":
        x, op = x.div_(group.size()), "sum"
    dist.all_reduce(x, _OPS[op], group)


def _sum_in_place(x, group, dim=None):
    x = x.contiguous()
    dist.all_reduce(x, group=group)
    return x


def _sum(x, group, dim=None):
    return _sum_in_place(x.clone(), group)


def _piece(x, group, dim):
    return x.chunk(group.size(), dim)[group.rank()].contiguous().clone()


def _sum_piece(x, group, dim):
    pieces = [piece.contiguous() for piece in x.chunk(group.size(), dim)]
    out = torch.empty_like(pieces[0])
    dist.reduce_scatter(out, pieces, group=group)
    return out


def _gather(x, group, dim):
    x = x.contiguous()
    pieces = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(pieces, x, group=group)
    return torch.cat(pieces, dim)


def _place(x, group, dim):
    ranks = range(group.size())
    return torch.cat([x if r == group.rank() else torch.zeros_like(x) for r in ranks], dim)


_KERNELS = {
    "keep": lambda x, group, dim: x,
    "copy": lambda x, group, dim: x.clone(),
    "sum": _sum,
    "sum_in_place": _sum_in_place,
    "piece": _piece,
    "sum_piece": _sum_piece,
    "gather": _gather,
    "place": _place,
}


@functools.cache
def _collective(src, dst, written):
    dim = src.dim if isinstance(src, S) else getattr(dst, "dim", None)
    if isinstance(dst, S):
        kernel = "sum_piece" if src is P else "piece"
    else:
        kernel = "gather" if isinstance(src, S) else "sum" if src is P else "copy"

    @spmd.typed_collective("group", src=src, dst=dst)
    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, group):
            ctx.group = group
            return _KERNELS[kernel](x, group, dim)

        @staticmethod
        def backward(ctx, grad):
            return _KERNELS[written](grad, ctx.group, dim), None

    return Collective


def custom(x, group, src, dst, backward):
    return _collective(src, dst, backward).apply(x, group)


@spmd.register_local_autograd_function
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, sums):
        ctx.save_for_backward(a, b)
        ctx.sums = sums
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        needs_a, needs_b, _ = ctx.needs_input_grad
        for_b = grad * a if needs_b else None
        if needs_b and ctx.sums is not None:
            for_b = _sum(for_b, ctx.sums)
        return grad * b if needs_a else None, for_b, None


def recomputed(a, b, reentrant):
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    return checkpoint(lambda a, b: a.sin() * b, a, b, **options)


def hooked(x, group, hook):
    x = x.clone()
    x.register_hook(lambda grad: _KERNELS[hook](grad, group, None))
    return x


def on_gradient(w, group, op):
    def reduced(grad):
        grad = grad.contiguous().clone()
        raw_all_reduce(grad, group, op)
        return grad

    w.register_hook(reduced)


def after_accumulating(w, group, op):
    w.register_post_accumulate_grad_hook(lambda w: raw_all_reduce(w.grad, group, op))


def clear(w, in_place):
    if in_place and w.grad is not None:
        w.grad.zero_()
    else:
        w.grad = None


def update(*weights, how, averaged):
    weights = [w for w in weights if w.grad is not None]
    if weights and how in ("sgd", "foreach"):
        torch.optim.SGD(weights, lr=0.01, foreach=how == "foreach").step()
        return
    for w in weights:
        if how == "alias":
            w.data.view(-1).add_(w.grad.flatten(), alpha=-0.01)
        elif how == "assign":
            w.data = w.data - 0.01 * w.grad
        else:
            with torch.no_grad():
                w -= 0.01 * w.grad


NAMES = {
    "torch": torch,
    "F": torch.nn.functional,
    "f64": torch.float64,
    "R": R,
    "I": I,
    "V": V,
    "P": P,
    "S": S,
    **{f.__name__: f for f in (data, param, custom, recomputed, hooked, raw_all_reduce)},
    **{f.__name__: f for f in (on_gradient, after_accumulating, clear, update)},
    **{name: getattr(spmd, name) for name in ("all_reduce", "all_gather", "reduce_scatter")},
    **{name: getattr(spmd, name) for name in ("all_to_all", "convert", "reinterpret")},
    "redistribute": spmd.redistribute,
    "declare_share": lambda x, group: spmd.assert_type(x, {group: P}),
    "product": lambda a, b, sums=None: Product.apply(a, b, sums),
    "backward": lambda root, seed=None: root.backward(None if seed is None else seed.clone()),
    "raw_broadcast": lambda x, group: dist.broadcast(x, group=group, group_src=0),
    "raw_all_gather": lambda out, x, group: raw_gather(out, x, group),
    "raw_reduce_scatter": lambda out, x, group: raw_scatter(out, x, group=group),
    "raw_all_to_all": lambda out, x, group: dist.all_to_all_single(out, x, group=group),
}
