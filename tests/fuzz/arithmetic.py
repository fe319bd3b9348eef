"""Collectives as plain arithmetic on a tensor of shape [groups, ranks in a group, ...].

Types are letters, and an int `d` is S(d).
"""

import torch

DUAL = {"R": "P", "P": "R"}


def keep(x):
    return x


def total(x):
    return x.sum(1, keepdim=True).expand_as(x)


def average(x):
    return total(x) / x.shape[1]


def maximum(x):
    return x.amax(1, keepdim=True).expand_as(x)


def first(x):
    return x[:, :1].expand_as(x)


def first_only(x):
    return torch.cat([x[:, :1], torch.zeros_like(x[:, 1:])], 1)


def _join(pieces, form):
    """Each of `pieces` is [groups, ...]."""
    return torch.stack(pieces, 1) if form == "V" else torch.cat(pieces, 1 + form)


def _cut(whole, form, count):
    return whole.unbind(1) if form == "V" else whole.chunk(count, 1 + form)


def gather(x, form):
    return torch.stack([_join(x.unbind(1), form)] * x.shape[1], 1)


def own_piece(x, form):
    count = x.shape[1]
    return torch.stack([_cut(x[:, rank], form, count)[rank] for rank in range(count)], 1)


def own_place(x, form):
    ranks, zeros = range(x.shape[1]), torch.zeros_like(x[:, 0])
    rows = [_join([x[:, r] if at == r else zeros for at in ranks], form) for r in ranks]
    return torch.stack(rows, 1)


def exchange(x, src, dst):
    ranks = range(x.shape[1])
    sent = [_cut(x[:, rank], dst, len(ranks)) for rank in ranks]
    return torch.stack([_join([sent[s][r] for s in ranks], src) for r in ranks], 1)


def move(src, dst):
    """The function that goes from `src` to `dst` and keeps the meaning."""
    if src == "P":
        return total if dst in ("R", "I") else lambda x: own_piece(total(x), dst)
    if src in ("R", "I"):
        if dst in ("R", "I", "P"):
            return first_only if dst == "P" else keep
        return lambda x: own_piece(x, dst)
    if dst in ("R", "I"):
        return lambda x: gather(x, src)
    return (lambda x: own_place(x, src)) if dst == "P" else lambda x: exchange(x, src, dst)


def move_back(src, dst):
    """The backward that the documentation gives for that move."""
    return move(DUAL.get(dst, dst), DUAL.get(src, src))


def across(groups, function, values):
    """Apply `function` to a list of tensors, one for each rank. The results are new tensors."""
    if function is keep:
        return list(values)
    order = [rank for group in groups for rank in group]
    stacked = torch.stack([values[rank] for rank in order]).unflatten(0, (len(groups), -1))
    results = dict(zip(order, function(stacked).flatten(0, 1).unbind(), strict=True))
    return [results[r].clone(memory_format=torch.contiguous_format) for r in range(len(order))]


def transposed(groups, function, shape, grads):
    """The true derivative of a linear `function`, which autograd finds."""
    if function is keep:
        return grads
    order = [rank for group in groups for rank in group]
    with torch.enable_grad():
        x = grads[0].new_zeros((len(groups), len(groups[0]), *shape), requires_grad=True)
        y = function(x)
    (found,) = torch.autograd.grad(y, x, torch.stack([grads[r] for r in order]).view_as(y))
    results = dict(zip(order, found.flatten(0, 1).unbind(), strict=True))
    return [results[rank] for rank in range(len(order))]
