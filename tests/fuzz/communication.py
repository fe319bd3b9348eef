"""Writing collectives: the library's, raw ones, and those in Functions and hooks."""

import math

from tests.fuzz.operations import OperationWriter
from tests.fuzz.program import AXES
from tests.fuzz.writer import kinds_of, spelled

_MOVES = {
    "P": "all_reduce:R all_reduce:R all_reduce:I reduce_scatter:S reduce_scatter:V",
    "R": "convert:I convert:V convert:S convert:S convert:P reinterpret:I reinterpret:V "
    "reinterpret:P",
    "I": "convert:R convert:R convert:V convert:S convert:P reinterpret:R reinterpret:V "
    "reinterpret:P",
    "V": "all_gather:R all_gather:I all_to_all:V convert:P reinterpret:P reinterpret:P "
    "all_reduce:R all_reduce:I reduce_scatter:S",
    "S": "all_gather:R all_gather:R all_gather:I all_to_all:S convert:P",
}
_BACKWARDS = {
    "IR": ("sum", "keep"),
    "PR": ("sum", "keep"),
    "PI": ("keep", "sum"),
    "SR": ("sum_piece", "piece"),
    "SI": ("piece", "sum_piece"),
    "IS": ("gather", "place"),
    "RS": ("place", "gather"),
    "PS": ("gather", "place"),
}
"""For each Function, the right backward and a wrong one."""
_MOST_ELEMENTS = 150


class CommunicationWriter(OperationWriter):
    def _group_for(self, a):
        """A group, and the type that `a` is said to have there."""
        kinds, group = kinds_of(a), self.rng.choice(list(self.groups))
        if len({kinds[axis] for axis in self.groups[group]}) > 1 and not self.slip():
            group = self.rng.choice(group)
        src = kinds[self.groups[group][0]]
        if isinstance(src, int) and not self.slip():
            innermost = AXES[a.claim.spec[src][-1]]
            group = group if group[-1] == innermost else innermost
        if src == "?" or self.slip():
            wrong = self.any_kind(len(a.shape))
            # The likeliest mistake about a shard is to name another dim.
            src = (
                (src + 1) % len(a.shape) if isinstance(src, int) and wrong in ("R", "I") else wrong
            )
        if src == "V" and self.local and a.shape and self.chance(0.4):
            src = self.rng.randrange(len(a.shape))
        return group, src

    def _destination(self, a, group, op, src, dst):
        """`dst` with its dim, or None if the shape of `a` does not allow the move."""
        size = self.size_of(group)
        grows = op in ("all_gather", "convert") and src not in ("R", "I")
        if grows and (math.prod(a.shape) * size > _MOST_ELEMENTS or len(a.shape) > 2):
            return None
        if dst == "S":
            dims = [d for d, n in enumerate(a.shape) if n % size == 0 and d != src]
            return self.rng.choice(dims) if dims else None
        if dst == "V" and not (self.local and (op == "reinterpret" or a.shape[:1] == (size,))):
            return None
        return dst

    def collective(self):
        a = self.pick()
        group, src = self._group_for(a)
        moves = _MOVES["S" if isinstance(src, int) else src].split()
        for op, form in (move.split(":") for move in self.rng.sample(moves, 3)):
            if (dst := self._destination(a, group, op, src, form)) is not None:
                self.move(a, group, op, src, dst)
                return

    def move(self, a, group, op, src, dst):
        options = ", expert_mode=True" if op in ("convert", "reinterpret") else ""
        if op in ("all_reduce", "reduce_scatter") and self.chance(0.3):
            is_free = a.storage not in self.saved | {weight.storage for weight in self.weights}
            in_place = op == "all_reduce" and is_free and self.chance(0.6)
            options = ", inplace=True" if in_place else ", op='avg'"
        elif op != "reinterpret" and src != "V" and self.chance(0.15):
            op, options = "redistribute", ""
        types = f"src={spelled(src)}, dst={spelled(dst)}"
        return self.assign(f"{op}({a.name}, {group}, {types}{options})")

    def function(self):
        a = self.pick(lambda value: value.requires_grad) or self.pick()
        group, src = self._group_for(a)
        letter = "S" if isinstance(src, int) else "P" if src == "V" else src
        pair = self.rng.choice([pair for pair in _BACKWARDS if pair[0] == letter])
        op = "all_gather" if letter == "S" else "convert" if letter != "P" else "all_reduce"
        src = "P" if letter == "P" else src
        if (dst := self._destination(a, group, op, src, pair[1])) is None:
            return
        # A V passed as P takes any gradient but P, so types cannot tell `place` from `gather`.
        is_visible = pair != "PS" or "V" not in a.claim.kinds
        backward = _BACKWARDS[pair][is_visible and (self.slip() or self.slip())]
        backward = "sum_in_place" if backward == "sum" and self.chance(0.5) else backward
        types = f"src={spelled(src)}, dst={spelled(dst)}"
        self.assign(f"custom({a.name}, {group}, {types}, backward={backward!r})")

    def _not_varying(self, a):
        """An axis on which a needless sum of the gradient of `a` would show in the types."""
        axes = [AXES[axis] for axis, kind in enumerate(a.claim.kinds) if kind in "RIP"]
        return self.rng.choice(axes) if axes else None

    def local_function(self):
        if a := self.pick(self.is_whole):
            b = self.partner(a, "other")
            group = self.slip() and self._not_varying(b)
            sums = f", sums={group}" if group else ""
            self.assign(f"product({a.name}, {b.name}{sums})", saves=[a, b])

    def hook(self):
        if a := self.pick(lambda value: value.requires_grad):
            group = (self.slip() or self.slip()) and self._not_varying(a)
            self.assign(f"hooked({a.name}, {group or 'X'}, {'sum' if group else 'keep'!r})")

    def raw_collective(self):
        a = self.writable()
        if a.requires_grad and not self.slip():
            a = self.assign(f"{a.name}.detach(){self.rng.choice(('.clone()',) * 3 + ('',))}")
        if not a.is_contiguous:
            a = self.assign(f"{a.name}.contiguous().clone()")
        group, src = self._group_for(a)
        size, calls = self.size_of(group), ["avg"]
        calls += ["sum", "sum"] if src not in ("R", "I") else []
        calls += ["max", "broadcast", "all_gather", "all_to_all"] if src != "P" else []
        call = self.rng.choice([*calls, "reduce_scatter"] if "sum" in calls else calls)
        if call in ("sum", "avg", "max"):
            self.run.emit(f"raw_all_reduce({a.name}, {group}, {call!r})")
        elif call == "broadcast":
            self.run.emit(f"raw_broadcast({a.name}, {group})")
        elif (
            a.shape and math.prod(a.shape) < 50 and (call == "all_gather" or a.shape[0] % size == 0)
        ):
            if not self.local and (call != "all_gather" or a.claim.spec):
                return  # A raw call does not say how its result is sharded.
            rows = {"all_gather": a.shape[0] * size, "reduce_scatter": a.shape[0] // size}
            out = self._buffer((rows.get(call, a.shape[0]), *a.shape[1:]), a)
            self.run.emit(f"raw_{call}({out.name}, {a.name}, {group})")

    def _buffer(self, shape, source):
        taken = self.saved | {source.storage, *(weight.storage for weight in self.weights)}

        def fits(v):
            is_free = v.storage not in taken and not v.requires_grad
            return v.shape == shape and v.is_contiguous and is_free

        return self.pick(fits) or self.assign(f"torch.zeros({shape}, dtype=f64)")
