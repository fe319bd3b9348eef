"""The statements that involve several ranks, by arithmetic. A tensor is a list, by rank."""

import math

import torch

from tests.fuzz import arithmetic
from tests.fuzz.arithmetic import across, keep, move, move_back, total
from tests.fuzz.program import groups_of, ranks_along

_REDUCTIONS = {"sum": total, "avg": arithmetic.average, "max": arithmetic.maximum}
_REDUCTIONS["divide_and_sum"] = arithmetic.average


class Counterexample(Exception):
    """The checker accepted something that the numbers contradict."""


def close(a, b):
    return a.shape == b.shape and (
        torch.equal(a, b) or (a - b).abs().max() <= 1e-8 * (1 + b.abs().max())
    )


class _Step(torch.autograd.Function):
    """A step on all ranks with two backwards: the true one, and the one that somebody wrote."""

    @staticmethod
    def forward(ctx, world, groups, forward, written, *values):
        ctx.step = world, groups, forward, written, values[0].shape
        return tuple(value.detach() for value in across(groups, forward, values))

    @staticmethod
    def backward(ctx, *grads):
        world, groups, forward, written, shape = ctx.step
        if world.truthful:
            grads = arithmetic.transposed(groups, forward, shape, grads)
        elif written == "sum_in_place":
            grads = [grad.contiguous() for grad in grads]
            _write(grads, across(groups, total, grads))
        else:
            grads = across(groups, written, grads)
        return None, None, None, None, *grads


def _write(targets, values):
    with torch.no_grad():
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


def _copy(x):
    return x.clone()


class _Parameter:
    def __init__(self, values, kinds):
        self.values, self.kinds = values, kinds
        self.hooks, self.late_hooks = [], []
        self.truth = None
        """The true gradient, summed over the backward passes since it was cleared."""


class World:
    """Each public method is a function that programs call."""

    def __init__(self, mesh):
        self._mesh, self._size = mesh, math.prod(mesh)
        self._parameters = {}
        self._random = torch.Generator().manual_seed(0)
        self.truthful = False

    def names(self):
        groups = {name: ranks_along(self._mesh, a) for name, a in groups_of(self._mesh).items()}
        functions = {name: getattr(self, name) for name in FUNCTIONS}
        return {**groups, **functions, **{kind: kind for kind in "RIVP"}, "S": int}

    def _along(self, kinds, wanted):
        return ranks_along(self._mesh, tuple(a for a, k in enumerate(kinds) if k in wanted))

    def data(self, shape, *kinds):
        drawn = torch.randn((self._size, *shape), dtype=torch.float64, generator=self._random)
        source = {rank: group[0] for group in self._along(kinds, ("R", "I")) for rank in group}
        return [drawn[source[rank]].clone() for rank in range(self._size)]

    def param(self, shape, *kinds):
        values = [value.requires_grad_() for value in self.data(shape, *kinds)]
        self._parameters[id(values[0])] = _Parameter(values, kinds)
        return values

    def _step(self, x, groups, forward, written):
        if x[0].requires_grad:
            return list(_Step.apply(self, groups, forward, written, *x))
        return [value.detach() for value in across(groups, forward, x)]

    def convert(self, x, groups, src, dst, expert_mode=False):
        return self._step(x, groups, move(src, dst), move_back(src, dst))

    redistribute = all_gather = all_to_all = convert

    def all_reduce(self, x, groups, src, dst, op="sum", inplace=False):
        count = len(groups[0]) if op == "avg" else 1
        forward, written = move("P", dst), move_back("P", dst)
        if op == "avg":
            result = self._step(
                x, groups, lambda x: forward(x) / count, lambda grad: written(grad) / count
            )
        else:
            result = self._step(x, groups, forward, written)
        return [a.copy_(b) for a, b in zip(x, result, strict=True)] if inplace else result

    reduce_scatter = all_reduce

    def reinterpret(self, x, groups, src, dst, expert_mode=False):
        written = total if src == "I" else arithmetic.first_only if dst == "I" else keep
        return self._step(x, groups, keep, written)

    def custom(self, x, groups, src, dst, backward):
        dim = src if isinstance(src, int) else dst
        written = {
            "keep": keep,
            "sum": total,
            "sum_in_place": "sum_in_place",
            "piece": move("R", dim),
            "sum_piece": move("P", dim),
            "gather": move(dim, "R"),
            "place": move(dim, "P"),
        }[backward]
        forward = move(src, dst)
        return self._step(x, groups, _copy if forward is keep else forward, written)

    def product(self, a, b, sums=None):
        if sums is not None:
            b = self._step(b, sums, keep, total)
        return [x * y for x, y in zip(a, b, strict=True)]

    def recomputed(self, a, b, reentrant):
        return [x.sin() * y for x, y in zip(a, b, strict=True)]

    def declare_share(self, x, groups):
        """It changes only what the checker claims."""

    def hooked(self, x, groups, hook):
        return self._step(x, groups, _copy, _copy if hook == "keep" else total)

    def raw_all_reduce(self, x, groups, op):
        self._overwrite(x, groups, _REDUCTIONS[op])

    def raw_broadcast(self, x, groups):
        self._overwrite(x, groups, arithmetic.first)

    def _overwrite(self, x, groups, function):
        if x[0].is_leaf:
            _write(x, across(groups, function, [value.detach() for value in x]))
        else:  # Autograd sees nothing, so the written backward does nothing.
            for value, result in zip(x, self._step(x, groups, function, keep), strict=True):
                value.copy_(result)

    def raw_all_gather(self, out, x, groups):
        _write(out, across(groups, move(0, "R"), [value.detach() for value in x]))

    def raw_reduce_scatter(self, out, x, groups):
        _write(out, across(groups, move("P", 0), [value.detach() for value in x]))

    def raw_all_to_all(self, out, x, groups):
        _write(out, across(groups, move(0, 0), [value.detach() for value in x]))

    def on_gradient(self, w, groups, op):
        self._parameters[id(w[0])].hooks.append((groups, _REDUCTIONS[op]))

    def after_accumulating(self, w, groups, op):
        self._parameters[id(w[0])].late_hooks.append((groups, _REDUCTIONS[op]))

    def backward(self, root, seed=None, *, copies):
        """`copies` is how many ranks hold each value of the loss."""
        seed = seed or [torch.ones_like(value) for value in root]
        parameters = list(self._parameters.values())
        leaves = [value for parameter in parameters for value in parameter.values]
        self.truthful = True
        try:
            shares = self._shares_of(seed, copies)
            true = torch.autograd.grad(root, leaves, shares, retain_graph=True, allow_unused=True)
        finally:
            self.truthful = False
        earlier = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(root, [value.clone() for value in seed])
        written = [leaf.grad for leaf in leaves]
        for leaf, grad in zip(leaves, earlier, strict=True):
            leaf.grad = grad
        for at, parameter in enumerate(parameters):
            ranks = slice(at * self._size, (at + 1) * self._size)
            if written[ranks][0] is not None:
                self._accumulate(parameter, written[ranks], true[ranks])

    def _shares_of(self, seed, copies):
        return [value / copies for value in seed]

    def _sum(self, values, kinds, wanted):
        groups = self._along(kinds, wanted)
        return values if len(groups[0]) == 1 else across(groups, total, values)

    def _accumulate(self, parameter, written, true):
        # The copies of a parameter are one variable, whose derivative is the sum of theirs.
        true = torch.stack(self._sum(true, parameter.kinds, ("R", "I")))
        self._require_right_backward(torch.stack(self._sum(written, parameter.kinds, ("R",))), true)
        parameter.truth = true if parameter.truth is None else parameter.truth + true
        for groups, function in parameter.hooks:
            written = across(groups, function, written)
        for leaf, grad in zip(parameter.values, written, strict=True):
            leaf.grad = grad.contiguous().clone() if leaf.grad is None else leaf.grad.add_(grad)
        for groups, function in parameter.late_hooks:
            self._overwrite([leaf.grad for leaf in parameter.values], groups, function)

    def _require_right_backward(self, written, true):
        if not close(written, true):
            raise Counterexample("backward gives a wrong gradient")

    def clear(self, w, in_place):
        self._parameters[id(w[0])].truth = None
        for leaf in w:
            leaf.grad = leaf.grad.zero_() if in_place and leaf.grad is not None else None

    def update(self, *weights, how, averaged):
        for w in weights:
            parameter = self._parameters[id(w[0])]
            if w[0].grad is None:
                continue
            count = len(self._along(parameter.kinds, ("R",))[0]) if averaged else 1
            grads = torch.stack([leaf.grad for leaf in w])
            true = grads * 0 if parameter.truth is None else parameter.truth / count
            if not close(grads, true):
                raise Counterexample("the update uses a wrong gradient")
            _write(w, [leaf.detach() - 0.01 * leaf.grad for leaf in w])


FUNCTIONS = frozenset(name for name in vars(World) if name[0] != "_" and name != "names")
