"""Rules broken on purpose. If the generator did not find these, its silence would mean nothing."""

import contextlib
from typing import NamedTuple
from unittest import mock

from spmd_types import I, P, R, V
from spmd_types._checker import memo
from spmd_types._core.diagnostics.errors import Conflict
from spmd_types._core.rules.raw import raw_result
from tests.fuzz.verdicts import try_seed


class Mutant(NamedTuple):
    target: str
    """A function, by the name under which its caller knows it."""
    broken: object
    """Called with the real function, and then its arguments."""


def returning(value):
    return lambda real, *args, **kwargs: value


def overlooking(code, value=None):
    def broken(real, *args, **kwargs):
        try:
            return real(*args, **kwargs)
        except Conflict as conflict:
            if conflict.code.name != code:
                raise
            return value

    return broken


def _varying_as_replicated(real, values, *args):
    result = real(values, *args)
    return R if result is V and any(value.kind is R for value in values) else result


def _scatter_as_replicated(real, typ, call, *args, **kwargs):
    kind = "all_reduce" if call.kind == "reduce_scatter" else call.kind
    return real(typ, call._replace(kind=kind), *args, **kwargs)


def _no_pending_sum(real, *args):
    plan = real(*args)
    whole = (t.with_axes({a: R for a, k in t.axes.items() if k is P}) for t in plan.results)
    return plan._replace(results=tuple(whole)) if plan.summed else plan


def _specs_reversed(real, *args):
    return [s._replace(spec=s.spec and s.spec[::-1]) for s in real(*args)]


def _also_fitting(expected_kind, found_kind):
    return lambda real, *pair: pair == (expected_kind, found_kind) or real(*pair)


_RULES, _FITS = "_core.rules.axis.", "_checker.autograd.gradients.gradient_fits"
MUTANTS = {
    "R and V give R": Mutant(_RULES + "_combine", _varying_as_replicated),
    "I with a gradient mixes with anything": Mutant(
        _RULES + "_relax_invariant",
        lambda real, values, linear: overlooking("INVARIANT_MIXED", {v.kind for v in values})(
            real, values, linear
        ),
    ),
    "P passes a nonlinear op": Mutant(_RULES + "_require_linear", overlooking("PARTIAL_NONLINEAR")),
    "P plus R is P": Mutant(_RULES + "_require_linear", overlooking("PARTIAL_AFFINE")),
    "P with V is P": Mutant(_RULES + "_require_linear", overlooking("PARTIAL_VARYING")),
    "a collective ignores src": Mutant(
        "_core.rules.moves.check_source", overlooking("WRONG_SOURCE")
    ),
    "a raw sum takes R": Mutant("_core.rules.raw._check_input", overlooking("SUMMED_TWICE")),
    "a raw maximum takes P": Mutant("_core.rules.raw._check_input", overlooking("WRONG_SOURCE")),
    "a raw reduce-scatter gives R": Mutant(
        "_checker.distributed.check.raw_result", _scatter_as_replicated
    ),
    "any loss will do": Mutant(
        "_checker.autograd.backward._check_loss", overlooking("BAD_LOSS", True)
    ),
    "any seed will do": Mutant(
        "_checker.autograd.backward._check_seed", overlooking("BAD_SEED", True)
    ),
    "a share fits a whole gradient": Mutant(_FITS, _also_fitting(I, P)),
    "a whole gradient fits a share": Mutant(_FITS, _also_fitting(P, R)),
    "a hook may reduce": Mutant("_checker.autograd.hooks._verify", returning(None)),
    "a reduced gradient takes new shares": Mutant(
        "_checker.autograd.backward.accumulated", lambda real, old, share: share
    ),
    "aliases do not see writes": Mutant("_runtime.memory._has_aliases", returning(False)),
    "relabelled aliases do not": Mutant("_runtime.memory.allows_more", returning(False)),
    "parameters take any write": Mutant(
        "_checker.memory.write_rules._parameter_type",
        lambda real, scope, own, value, **options: own,
    ),
    "raw collectives are differentiable": Mutant(
        "_checker.distributed.check.note_hidden_write", returning(None)
    ),
    "writes through .data are too": Mutant("_runtime.memory.unrecorded_writes", returning([])),
    "a sum over a sharded dim is whole": Mutant("_checker.ops.plan._sharded", _no_pending_sum),
    "a sharding lands on another dim": Mutant("_checker.ops.plan.propagate", _specs_reversed),
    "a gather ignores the sharded dim": Mutant(
        "_core.rules.moves._check_sharding", returning(None)
    ),
}


@contextlib.contextmanager
def mutated(name):
    target, broken = MUTANTS[name]
    patch = mock.patch(f"spmd_types.{target}", lambda *args, **kw: broken(real, *args, **kw))
    real = getattr(patch.getter(), patch.attribute)
    _forget()
    try:
        with patch:
            yield
    finally:
        _forget()


def expose(name, seeds):
    """The first of `seeds` whose program shows that the mutant is unsound, or None."""
    with mutated(name):
        return next((seed for seed in seeds if try_seed(seed).outcome == "unsound"), None)


def _forget():
    memo._forget()
    raw_result.cache_clear()
