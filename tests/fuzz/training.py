"""Writing a whole program: forward, backward, gradient reduction and an update, once or twice."""

import math

from tests.fuzz.communication import CommunicationWriter
from tests.fuzz.program import AXES, Program
from tests.fuzz.writer import kinds_of

_MESHES = ((2,), (2,), (2,), (3,), (2, 2), (2, 2), (2, 2), (2, 2), (3, 2), (2, 2, 2))
_FORWARD = {
    "source": 1,
    "factory": 2,
    "unary": 3,
    "binary": 4,
    "contraction": 3,
    "along_a_dim": 2,
    "concatenation": 1,
    "view": 3,
    "write": 6,
    "collective": 7,
    "raw_collective": 2,
    "function": 3,
    "local_function": 1,
    "hook": 1,
    "indexed": 2,
    "recomputation": 0.5,
    "declaration": 0.5,
}
_UPDATES = ("sgd", "foreach", "alias", "alias", "assign", "assign", "no_grad", "no_grad")


def draw_header(rng):
    return Program(rng.choice(_MESHES), local=rng.random() < 0.6, strict=rng.random() < 0.85)


class TrainingWriter(CommunicationWriter):
    def write_program(self):
        self.averaged = self.chance(0.35)
        self.hooked, self.unreduced = set(), set()
        shape = self.any_shape()
        kinds = [self.any_kind(len(shape)) for _ in self.mesh]
        self.fresh(shape, ["I" if kind == "P" else kind for kind in kinds], learned=True)
        if self.chance(0.15):
            self.write_to_weight()
        self.microbatch(self.rng.randint(2, 9))
        if self.chance(0.25):
            if self.chance(0.4):
                self.reduce_and_update()
                for weight in self.weights:
                    if not self.slip():
                        self.run.emit(f"clear({weight.name}, in_place={self.chance(0.5)})")
            elif self.averaged or self.slip():
                self.reduce()
            self.microbatch(self.rng.randint(1, 3))
        self.reduce_and_update()

    def microbatch(self, length):
        for kind in self.rng.choices(list(_FORWARD), list(_FORWARD.values()), k=length):
            getattr(self, kind)()
        if self.chance(0.15):
            self.reduce_in_hooks(self.rng.choice(self.weights))
        if self.chance(0.12):
            self.keep_gradients_in_a_bucket()
        self.backward()
        weights, values = {weight.name for weight in self.weights}, self.run.values
        self.pool = [n for n in self.pool if n in weights or not values[n].requires_grad]
        self.saved.clear()

    def backward(self):
        a = self.pick(lambda value: value.requires_grad)
        if self.chance(0.15):
            root = self.assign(f"{a.name}.clone()")
            kinds = [{"R": "P", "P": "R", "?": "R"}.get(kind, kind) for kind in kinds_of(root)]
            kinds = [self.any_kind(len(a.shape)) if self.slip() else kind for kind in kinds]
            self.run.emit(f"backward({root.name}, {self.fresh(a.shape, kinds, False).name})")
            return
        terms = [a, *[self.pick(lambda value: value.requires_grad)] * self.chance(0.4)]
        kinds = self.rng.choices("IP", k=len(self.mesh))
        loss = self.assign(" + ".join([self.loss_of(term, kinds).name for term in terms]) + " * 2")
        if "P" in loss.claim.kinds and self.chance(0.15):
            logged = self.assign(f"{loss.name}.detach()")
            self.run.emit(
                f"raw_all_reduce({logged.name}, {AXES[loss.claim.kinds.index('P')]}, 'sum')"
            )
        self.run.emit(f"backward({loss.name})")

    def loss_of(self, a, kinds):
        """Weights in the sum keep its gradient from being all ones, which would hide mistakes."""
        a = self.now(a)
        if "P" not in a.claim.kinds:
            loss = self.assign(f"{a.name}.sin().sum()")
        else:
            loss = self.assign(f"({a.name} * {self.partner(a, 'same', gradless=True).name}).sum()")
        for axis, dst in enumerate(kinds):
            src = loss.claim.kinds[axis]
            if src not in (dst, "?") and not self.slip():
                op = "convert" if src in "RI" else "all_reduce" if dst == "I" else "reinterpret"
                loss = self.move(loss, AXES[axis], op, src, dst)
        return loss

    def groups_to_reduce(self, weights):
        """Mistakes leave out an axis, or add one. Never one that is V: types allow summing a V."""
        kinds = [{w.claim.kinds[axis] for w in weights} for axis in range(len(self.mesh))]
        axes = [
            AXES[axis]
            for axis, found in enumerate(kinds)
            if "V" not in found and (found == {"R"}) != self.slip()
        ]
        groups = ["".join(axes)] if len(axes) > 1 and self.chance(0.5) else axes
        return groups + groups[:1] * self.slip()

    def _reduction(self):
        return "max" if self.slip() and self.chance(0.3) else "avg" if self.averaged else "sum"

    def reduce_in_hooks(self, weight):
        if weight.name not in self.hooked and not self.run.has_gradient(weight.name):
            self.hooked.add(weight.name)
            hook = self.rng.choice(("on_gradient", "after_accumulating"))
            for group in self.groups_to_reduce([weight]):
                self.run.emit(f"{hook}({weight.name}, {group}, {self._reduction()!r})")

    def keep_gradients_in_a_bucket(self):
        weights = [w for w in self.weights if not self.run.has_gradient(w.name)]
        size = sum(math.prod(w.shape) for w in weights)
        bucket = self.assign(f"torch.zeros({size + 1}, dtype=f64)", "b")
        for weight, part in self._parts(bucket, weights):
            self.run.emit(f"{weight.name}.grad = {part}")

    def _parts(self, bucket, weights):
        start = 0
        for weight in weights:
            stop = start + math.prod(weight.shape)
            yield weight, f"{bucket.name}[{start}:{stop}].view({weight.shape})"
            start = stop

    def reduce(self):
        weights = [w for w in self.weights if self.run.has_gradient(w.name)]
        weights = [w for w in weights if w.name not in self.hooked or self.slip()]
        while weights:
            first = weights[0]
            alike = [w for w in weights if w.claim.kinds == first.claim.kinds]
            batch = alike if self.chance(0.3) else [first]
            weights = [w for w in weights if w not in batch]
            if groups := self.groups_to_reduce(batch):
                self._reduce_batch(batch, groups)

    def _reduce_batch(self, weights, groups):
        grads = [self.assign(f"{w.name}.grad", "g") for w in weights]
        if len(weights) == 1 and grads[0].is_contiguous and self.chance(0.8):
            for group in groups:
                self._reduce(grads[0], group)
            return
        flat = ", ".join(f"{grad.name}.flatten()" for grad in grads)
        bucket = self.assign(f"torch.cat([{flat}])", "b")
        for group in groups:
            self._reduce(bucket, group)
        for grad, part in self._parts(bucket, grads):
            if not self.slip():
                self.run.emit(f"{grad.name}.copy_({part})")

    def _reduce(self, grad, group):
        op, form = self._reduction(), self.rng.random()
        if op == "avg" and form < 0.3:
            self.run.emit(f"raw_all_reduce({grad.name}, {group}, 'divide_and_sum')")
        elif op != "max" and form > 0.75:
            call = f"{grad.name}, {group}, src=P, dst={self.rng.choice('RI')}, op={op!r}"
            self.run.emit(f"all_reduce({call}, inplace=True)")
        else:
            self.run.emit(f"raw_all_reduce({grad.name}, {group}, {op!r})")

    def reduce_and_update(self):
        self.reduce()
        names, how = ", ".join(w.name for w in self.weights), self.rng.choice(_UPDATES)
        self.run.emit(f"update({names}, how={how!r}, averaged={self.averaged})")
