"""The join of profiles is that of a semilattice, and a file keeps all of a profile."""

import json

from hypothesis import given
from hypothesis import strategies as st

from spmd_types._profiles.as_annotations import as_source
from spmd_types._profiles.files import dumps, from_json
from spmd_types._profiles.profile import (
    LEVELS,
    OF_STAGES,
    TYPES,
    Profile,
    Stage,
    entries,
    join,
    local,
    look_up,
    of_pattern,
)

AXES = ["dp", "tp"]
names = st.sampled_from(["a", "b", "return", 'x"\n', "é"])


def entries_of(section):
    path = [st.sampled_from(AXES) if level == "axis" else names for level in LEVELS[section]]
    return st.tuples(
        st.tuples(st.just(section), *path),
        st.sets(st.sampled_from([*TYPES, "S(0)", "S(1)"]), max_size=2),
    )


local_functions = st.tuples(st.tuples(st.just("functions"), names, names, names), st.none())
profiles = st.builds(
    Profile.of,
    st.sets(names).map(lambda more: {*AXES, *more}),
    st.lists(st.one_of(*map(entries_of, LEVELS), local_functions), max_size=8),
    st.dictionaries(
        st.builds(Stage, st.sampled_from(AXES), st.integers(0, 1), st.integers(2, 3)),
        st.lists(st.one_of(*map(entries_of, OF_STAGES)), max_size=3),
        max_size=2,
    ),
)


@given(profiles, profiles, profiles)
def test_the_join_is_commutative_associative_and_idempotent(a, b, c):
    assert dumps(join([a, b])) == dumps(join([b, a]))
    assert join([join([a, b]), c]) == join([a, join([b, c])])
    assert join([a, a]) == join([a, Profile()]) == a


@given(profiles, profiles)
def test_the_join_loses_no_observation(a, b):
    trees = dict(join([a, b]).trees())
    for stage, tree in a.trees():
        joined = dict(entries(trees[stage]))
        for path, words in entries(tree):
            assert words is None or words - {"equal"} <= joined[path] | local(joined[path])


@given(profiles)
def test_a_file_holds_the_whole_profile(profile):
    assert from_json(json.loads(dumps(profile))) == profile


@given(profiles)
def test_whatever_the_names_what_is_shown_is_python(profile):
    lines = list(as_source(profile))
    assert not any("\n" in line for line in lines)
    compile("\n".join(lines), "shown", "exec")


def test_partial_knowledge_gives_way_and_rivals_do_not():
    def joined(*observations):
        path = ("parameters", "Model", "weight", "tp")
        profile = join([Profile.of(["tp"], [(path, words)]) for words in observations])
        return dict(entries(profile.tree))[path], bool(profile.conflicts())

    assert joined([], []) == (set(), False)
    assert joined([], ["V"]) == ({"V"}, False)
    assert joined(["equal"], ["I"], []) == ({"I"}, False)
    assert joined(["R"], ["I"]) == ({"R", "I"}, True)
    assert joined(["equal"], ["V"]) == ({"equal", "V"}, True)
    assert joined(["V"], ["S(1)"]) == ({"S(1)"}, False)
    assert joined(["S(0)"], ["S(1)"]) == ({"S(0)", "S(1)"}, False)
    assert joined(["S(0)"], ["R"]) == ({"S(0)", "R"}, True)


def test_a_stage_that_was_not_recorded_is_like_those_in_its_role():
    def stage(weight, batch):
        return [(("parameters", "M", "w", "tp"), [weight]), (("inputs", "M", "(x)", "tp"), [batch])]

    stages = {Stage("pp", 0, 2): stage("I", "equal"), Stage("pp", 1, 2): stage("V", "V")}
    profile = Profile.of(["pp", "tp"], [], stages)

    def found(number, section, pattern):
        return look_up(profile, Stage("pp", number, 4), section, "M", pattern)["tp"]

    assert [found(at, "parameters", "w") for at in (0, 2, 3)] == [{"I"}, {"I", "V"}, {"V"}]
    assert [found(at, "inputs", "(x)") for at in (0, 2, 3)] == [{"equal"}, {"V"}, {"V"}]


def test_a_layer_at_a_new_place_is_like_those_of_its_class():
    varying, equal = {"tp": frozenset("V")}, {"tp": frozenset("I")}
    patterns = {"0:Column.bias": varying, "1:Row.bias": equal, "2:Column.bias": varying}
    assert of_pattern(patterns, "1:Column.bias") == varying
    assert of_pattern(patterns, "31:Row.bias") == equal
    assert of_pattern(patterns, "1:Norm.bias") is None
