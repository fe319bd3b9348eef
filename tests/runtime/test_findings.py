import dataclasses
import pickle

import spmd_types as spmd
from spmd_types._core.diagnostics.findings import Unverified, UnverifiedKind
from spmd_types._runtime.scope import unverified


def test_the_kind_of_a_region_travels_with_it_unseen():
    with spmd.typecheck(on_error="collect") as outer, spmd.typecheck(on_error="collect"):
        unverified("a guess", UnverifiedKind.PLACEHOLDER)
        unverified("a placeholder, but only in its wording")
    guess, other = pickle.loads(pickle.dumps(outer.summary)).unverified
    assert (guess.kind, other.kind) == (UnverifiedKind.PLACEHOLDER, UnverifiedKind.OTHER)
    plain = Unverified("a guess", guess.location, 1)
    assert (guess, hash(guess), repr(guess)) == (plain, hash(plain), repr(plain))
    assert list(dataclasses.asdict(guess)) == ["reason", "location", "count"]
