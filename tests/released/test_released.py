"""Programs written for a release keep working, and the files that it stored keep opening."""

import json
import pickle
import subprocess
import sys

import pytest

import spmd_types as spmd
from spmd_types.testing import fake_mesh
from tests.released import surface

RELEASES = sorted(path.parent for path in surface.HERE.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def released(folder):
    return json.loads((folder / "surface.json").read_text())


def test_there_is_a_release_to_be_held_to():
    assert "0.4.0" in [folder.name for folder in RELEASES]


def test_names_and_signatures(released):
    now = surface.names()
    for name, before in released["names"].items():
        assert name in now
        if before is not None:
            assert [each for each in now[name] if each in before] == before, name
            added = [each for each in now[name] if each not in before]
            assert not [each for each in added if each.endswith("required")], name
            positional = [each for each in before if " POSITIONAL" in each]
            assert now[name][: len(positional)] == positional, name


def test_flags(released):
    now = surface.flags()
    for flag, before in released["flags"].items():
        assert set(before["choices"]) <= set(now[flag]["choices"]), flag
        assert (before["nargs"], before["type"]) == (now[flag]["nargs"], now[flag]["type"]), flag


def test_codes_and_entry_points(released):
    assert set(map(tuple, released["codes"])) <= set(map(tuple, surface.codes()))
    assert set(released["entry_points"]) <= set(surface.entry_points())


@pytest.mark.parametrize("form", ["json", "sarif"])
@pytest.mark.parametrize("command", surface.COMMANDS)
def test_output(released, command, form):
    before, now = released["outputs"][f"{command} {form}"], surface.output(command, form)
    assert now["status"] == before["status"]
    assert set(before["keys"]) - set(now["keys"]) == set()
    assert set(before["files"]) <= set(now["files"])


def test_a_pickle_opens_in_a_process_that_has_imported_nothing(folder):
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run([sys.executable, "-c", code, folder / "values.pickle"], check=True, timeout=300)


def test_a_pickle_opens_whole(folder):
    stored, made = pickle.loads((folder / "values.pickle").read_bytes()), surface.values()
    for name in ("types", "axis", "spec", "type", "sharding", "audit"):
        assert stored[name] == made[name] and type(stored[name]) is type(made[name])
    found = stored["diagnostic"]
    assert isinstance(found, spmd.Diagnostic)
    assert (found.code, found.axis, found.location.line) == ("SPMD103", "dp", 1)
    assert isinstance(stored["error"], spmd.SpmdTypeError) and str(stored["error"]) == "no"
    with fake_mesh(dp=2, tp=4), spmd.typecheck(local=False):
        assert spmd.get_local_type(stored["tensor"]) == spmd.get_local_type(made["tensor"])
        assert spmd.get_partition_spec(stored["tensor"]) == spmd.get_partition_spec(made["tensor"])
        assert spmd.get_axis_local_type(stored["model"].weight, "tp") is spmd.I


def test_a_profile_opens_whole(folder, tmp_path):
    profile, copy = str(folder / "profile.json"), str(tmp_path / "copy.json")
    assert surface.spmd_types("profile", "merge", copy, profile).returncode == 0
    for file in (profile, copy):
        shown = surface.spmd_types("profile", "show", file).stdout
        assert shown == (folder / "profile.txt").read_text()


def test_a_profile_still_types_its_script(folder):
    options = ["--world-size", "16", "--ranks", "0", "--profile", str(folder / "profile.json")]
    done = surface.spmd_types("check", *options, "--format", "json", surface.RECORDED)
    found = json.loads(done.stdout)
    assert (done.returncode, found["diagnostics"]) == (0, [])
    assert found["summary"]["ops_checked"] > 100
