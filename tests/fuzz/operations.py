"""Writing ordinary ops, views and in-place writes."""

import math

from tests.fuzz.program import AXES
from tests.fuzz.writer import Writer, kinds_of

# The oracle lays results out in its own way, so whether `contiguous` copies must not matter.
_LINEAR = ("-{}", "{} * 0.5", "{} / 3", "{}.clone()", "{}.contiguous().clone()", "{} + 0", "{} * 0")
_NONLINEAR = ("{}.tanh()", "{}.sin()", "{} + 1", "1 - {}", "{}.relu()", "{}.clamp(max=0.5)")
_ALIASES = ("{}.detach()", "{}.data", "{}.view_as({})", "{}[...]")
_LIKE = ("torch.zeros_like({})", "torch.ones_like({})", "torch.full_like({}, 2)")
_FACTORIES = ("torch.zeros({}, dtype=f64)",) * 3 + ("torch.ones({}, dtype=f64)",)
# Without the product, PyTorch may give two leaves one `.grad` buffer, which the oracle does not.
_STACKED_SUM = "torch.stack([{}, {} * 1]).sum(0)"
_BINARY = {
    "sum": ("{} + {}", "{} - {}", "torch.add({}, {}, alpha=2)", _STACKED_SUM),
    "product": ("{} * {}", "torch.mul({1}, {0})"),
    "other": ("torch.maximum({}, {})", "{} / ({}.square() + 1)", "torch.where({1} > 0, {0}, {1})"),
}
_UPDATES = {
    "sum": ("{}.add_({})", "{}.sub_({})", "torch._foreach_add_([{}], [{}])"),
    "product": ("{}.mul_({})",),
    "other": ("{}.clamp_(min={})", "{0}.addcmul_({1}, {1})"),
}
_ALONG = {
    "linear": ("sum({})", "sum({}, keepdim=True)", "mean({})", "cumsum({})", "flip({})"),
    "other": ("softmax({})", "amax({})", "logsumexp({})"),
}


class OperationWriter(Writer):
    def is_whole(self, value):
        return "P" not in value.claim.kinds or self.slip()

    def free_dim(self, value):
        """A dim that is not sharded, or None."""
        sharded = () if self.slip() else kinds_of(value)
        dims = [dim for dim in range(len(value.shape)) if dim not in sharded]
        return self.rng.choice(dims) if dims else None

    def source(self):
        shape = self.any_shape()
        return self.fresh(shape, [self.any_kind(len(shape)) for _ in self.mesh], self.chance(0.7))

    def factory(self):
        a = self.pick()
        if self.chance(0.35):
            return self.assign(self.rng.choice(_LIKE).format(a.name))
        return self.assign(self.rng.choice(_FACTORIES).format(a.shape))

    def unary(self):
        a = self.pick()
        if self.chance(0.6) and self.is_whole(a):
            return self.assign(self.rng.choice(_NONLINEAR).format(a.name), saves=[a])
        return self.assign(self.rng.choice(_LINEAR).format(a.name))

    def along_a_dim(self):
        a = self.pick()
        if a.shape and self.chance(0.3):
            self.assign(f"{a.name}.sum({self.rng.randrange(len(a.shape))})")
        elif (dim := self.free_dim(a)) is not None:
            family = "other" if self.chance(0.4) and self.is_whole(a) else "linear"
            call = self.rng.choice(_ALONG[family]).format(dim)
            self.assign(f"{a.name}.{call}", saves=[a] * (family == "other"))

    def _role(self, a):
        role = self.rng.choice(("sum", "sum", "product", "product", "other"))
        return role if role != "other" or self.is_whole(a) else "sum"

    def binary(self):
        a = self.pick()
        role = self._role(a)
        template = self.rng.choice(_BINARY[role])
        if len(a.shape) > 1 and "stack" not in template and self.chance(0.25):
            b = self.partner(a, role, a.shape[-1:], {len(a.shape) - 1: 0})
        else:
            b = self.partner(a, role)
        self.assign(template.format(a.name, b.name), saves=[a, b] * (role != "sum"))

    def contraction(self):
        if a := self.pick(lambda value: value.shape):
            inner, outer, last = a.shape[-1], self.rng.choice(self.sizes), len(a.shape) - 1
            if self.chance(0.6):
                b = self.partner(a, "product", (inner, outer), {last: 0}, [1])
                self.assign(f"{a.name} @ {b.name}", saves=[a, b])
                return
            b = self.partner(a, "product", (outer, inner), {last: 1}, [0])
            y = self.assign(f"F.linear({a.name}, {b.name})", saves=[a, b])
            if self.chance(0.5):
                bias = self.partner(y, "sum", (outer,), {last: 0})
                self.assign(f"F.linear({a.name}, {b.name}, {bias.name})", saves=[a, b])

    def concatenation(self):
        a = self.pick()
        if (dim := self.free_dim(a)) is not None and math.prod(a.shape) < 50:
            self.assign(f"torch.cat([{a.name}, {self.partner(a, 'sum').name}], {dim})")

    def indexed(self):
        """Ops that read or write some rows, chosen by a list, a tensor or a mask."""
        a = self.pick() if self.chance(0.5) else self.writable()
        dim, form = self.free_dim(a), self.rng.random()
        if dim is None:
            return
        rows, shape = f"{':, ' * dim}[0]", (*a.shape[:dim], 1, *a.shape[dim + 1 :])
        is_writable = a.storage not in self.saved | {weight.storage for weight in self.weights}
        if form < 0.2 or not is_writable:
            self.assign(f"{a.name}[{':, ' * dim}[-1, 0]]")
        elif form < 0.4:
            mask, fill = self.partner(a, "same", gradless=True), int(self.slip())
            self.assign(f"{a.name}.masked_fill({mask.name} > 0, {fill})")
        else:
            b = self._distinct(self.partner(a, "sum", shape), a)
            added = f"{a.name}.index_add_({dim}, torch.tensor([0]), {b.name})"
            self.run.emit(added if form < 0.7 else f"{a.name}[{rows}] = {b.name}")
            self.saved |= {b.storage} if a.requires_grad or b.requires_grad else set()

    def index_into(self, a):
        """A basic index, and the shape that it gives."""
        dim = self.free_dim(a)
        if dim is None or a.shape[dim] < 2:
            return "...", a.shape
        size = a.shape[dim]
        cut = self.rng.randrange(1, size)
        parts = {f":{cut}": [cut], f"{cut}:": [size - cut], f"{cut}": [], "1::2": [size // 2]}
        text = self.rng.choice(list(parts))
        return ":, " * dim + text, (*a.shape[:dim], *parts[text], *a.shape[dim + 1 :])

    def view(self, a=None):
        a = a or self.pick()
        views = [f"{a.name}[{self.index_into(a)[0]}]" for _ in range(2)]
        views.append(self.rng.choice(_ALIASES).format(a.name, a.name))
        if len(a.shape) > 1:
            views += [f"{a.name}.transpose(0, -1)", f"{a.name}.flatten()"]
        if 0 < len(a.shape) < 3 and a.shape[0] % 2 == 0:
            views.append(f"{a.name}.unflatten(0, (-1, 2))")
        if a.shape and self.chance(0.1) and (dim := self.free_dim(a)) is not None:
            views = [f"{a.name}.narrow({dim}, 0, 1)"]
        return self.assign(self.rng.choice(views))

    def writable(self):
        """A value to write to, which is often a view of another."""
        learned = {weight.storage for weight in self.weights}
        a = self.pick(lambda v: v.storage not in self.saved and v.storage not in learned)
        if a is None or self.chance(0.15):
            a = self.assign(f"{self.pick().name}.clone()")
        axis = self.rng.randrange(len(self.mesh))
        if (src := a.claim.kinds[axis]) in "RI" and self.chance(0.15):
            dst = self.rng.choice(("VVP" if self.local else "P") + "RI".replace(src, ""))
            types = f"src={src}, dst={dst}, expert_mode=True"
            a = self.assign(f"reinterpret({a.name}, {AXES[axis]}, {types})")
        return self.view(a) if self.chance(0.4) else a

    def write(self):
        a, form = self.writable(), self.rng.random()
        if form < 0.15:
            nonlinear = ["tanh_()", "add_(1)"] if self.is_whole(a) else []
            self.run.emit(
                f"{a.name}.{self.rng.choice(['zero_()', 'fill_(2)', 'neg_()', *nonlinear])}"
            )
            self.saved |= {a.storage} if a.requires_grad else set()
        elif form < 0.55:
            self._overwrite(a)
        else:
            role = self._role(a)
            template = self.rng.choice(_UPDATES[role])
            b = self._distinct(self.partner(a, "same" if role == "product" else role), a)
            self.run.emit(template.format(a.name, b.name))
            if role != "sum" and (a.requires_grad or b.requires_grad):
                self.saved |= {a.storage, b.storage}

    def _distinct(self, b, a):
        return self.assign(f"{b.name}.clone()") if b.storage == a.storage else b

    def _overwrite(self, a):
        """Anything may replace a tensor's values, so the types are chosen freely."""
        index, shape = self.index_into(a) if self.chance(0.5) else (None, a.shape)
        b = self.chance(0.6) and self.pick(lambda v: v.shape == shape and v.storage != a.storage)
        if not b and shape == a.shape and self.chance(0.4):
            b = self._distinct(self.partner(a, "sum"), a)
        shape = shape[1:] if self.chance(0.1) and index is not None else shape
        b = b or self.fresh(shape, [self.any_kind(len(shape)) for _ in self.mesh], self.chance(0.4))
        if index is not None:
            self.run.emit(f"{a.name}[{index}] = {b.name}")
        elif not (a.requires_grad or b.requires_grad) and self.chance(0.3):
            self.run.emit(f"torch.neg({b.name}, out={a.name})")
        else:
            self.run.emit(f"{'with torch.no_grad(): ' * self.chance(0.2)}{a.name}.copy_({b.name})")

    def recomputation(self):
        if a := self.pick(lambda value: value.requires_grad and self.is_whole(value)):
            b = self.partner(a, "other")
            self.assign(f"recomputed({a.name}, {b.name}, {self.chance(0.3)})", saves=[a, b])

    def declaration(self):
        learned = {weight.storage for weight in self.weights}
        a = self.pick(lambda value: "V" in value.claim.kinds and value.storage not in learned)
        if a and self.local:
            self.run.emit(f"declare_share({a.name}, {AXES[a.claim.kinds.index('V')]})")

    def write_to_weight(self):
        w = self.rng.choice(self.weights)
        kinds = [self.any_kind(len(w.shape)) if self.chance(0.2) else k for k in kinds_of(w)]
        b = self.fresh(w.shape, kinds, learned=False)
        alias = self.rng.choice(("{}.data", "{}.detach()", "{}.detach()[...]", "{}"))
        call = f"{alias.format(w.name)}.{self.rng.choice(('add_', 'copy_', 'mul_'))}({b.name})"
        self.run.emit(f"with torch.no_grad(): {call}")
