"""What every part of the generator needs: values of a wanted type, and a rate of mistakes.

A statement is run under the checker as soon as it is written, and the types that it reports
steer the next. Here, a type on one axis is a letter, or an int `d` for S(d).
"""

import itertools
import math

from tests.fuzz.program import groups_of


def spelled(kind):
    return f"S({kind})" if isinstance(kind, int) else kind


def kinds_of(value):
    dims = map(value.claim.dim_of, itertools.count())
    return [k if d is None else d for k, d in zip(value.claim.kinds, dims, strict=False)]


class Writer:
    def __init__(self, run, rng):
        self.run, self.rng = run, rng
        self.mesh, self.local = run.header.mesh, run.header.local
        self.groups = groups_of(self.mesh)
        self.mistake_rate = rng.choice((0, 0.03, 0.06, 0.15))
        self.sizes = (2, 3, 6, 6) if 3 in self.mesh else (2, 2, 4, 4, 4)
        self.pool, self.weights = [], []
        self.saved = set()
        """The storages that autograd may have saved, which it is pointless to write to."""
        self._numbers = itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def slip(self):
        """Whether to make a mistake here."""
        return self.chance(self.mistake_rate)

    def size_of(self, group):
        return math.prod(self.mesh[axis] for axis in self.groups[group])

    def now(self, value):
        return self.run.values[value.name]

    def assign(self, expression, prefix="t", saves=()):
        value = self.run.emit(f"{prefix}{next(self._numbers)} = {expression}")
        if prefix in "tw":
            self.pool.append(value.name)
        if saves and value.requires_grad:
            self.saved.update(saved.storage for saved in (*saves, value))
        return value

    def pick(self, fits=lambda value: True):
        """A value that fits, most likely a recent one, or None."""
        found = [value for name in self.pool if fits(value := self.run.values[name])]
        return found[int(len(found) * self.rng.random() ** 0.4)] if found else None

    def any_kind(self, ndim):
        kind = self.rng.choice("RRRIVVVP")
        if kind == "V" and not self.local:
            return self.rng.randrange(ndim) if ndim else "R"
        return kind

    def any_shape(self):
        return tuple(self.rng.choices(self.sizes, k=self.rng.choice((1, 2, 2, 2))))

    def fresh(self, shape, kinds, learned):
        learned = learned and "P" not in kinds
        arguments = f"{shape}, {', '.join(map(spelled, kinds))}"
        if not learned:
            return self.assign(f"data({arguments})")
        self.weights.append(self.assign(f"param({arguments})", "w"))
        return self.weights[-1]

    def partner(self, a, role, shape=None, dims=None, free=(), gradless=False):
        """A second operand for `a`, in an op that is a sum, a product or nonlinear.

        `dims` maps the dims of `a` to the partner's, and `free` are its other dims.
        """
        shape = a.shape if shape is None else shape
        dims = dict(enumerate(range(len(shape)))) if dims is None else dims
        choices = [self._beside(kind, a, role, dims, free) for kind in kinds_of(a)]
        if self.slip():
            choices[self.rng.randrange(len(choices))] = [self.any_kind(len(shape))]

        def fits(b):
            return (
                b.shape == shape
                and not (gradless and b.requires_grad)
                and all(k in c for k, c in zip(kinds_of(b), choices, strict=True))
            )

        if self.chance(0.75) and (found := self.pick(fits)):
            return found
        kinds = [self.rng.choice(choice) for choice in choices]
        return self.fresh(shape, kinds, not gradless and self.chance(0.6))

    def _beside(self, kind, a, role, dims, free):
        varying = ["V"] if self.local else list(free)
        if isinstance(kind, int):
            return [dims.get(kind, "R")]
        if kind == "P":
            return ["P" if role == "sum" else "R"]
        if kind == "I" and a.requires_grad:
            return ["I"]
        if kind in "V?":
            return ["R", *varying]
        gradless = [] if a.requires_grad else ["I"]
        return ["R", "R", *gradless, *varying, *varying, *["P"] * (role == "product")]
