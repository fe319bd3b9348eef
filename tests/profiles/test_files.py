"""Reading, refusing and writing the file."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from spmd_types._profiles import files
from spmd_types._profiles.profile import Profile

TEXT = """\
{
  "spmd-types-profile": 1,
  "axes": ["dp", "tp"],
  "parameters": {
    "train.Model": {
      "bias": {"dp": "unknown", "tp": ["I", "V"]},
      "layers.*.weight": {"dp": "R", "tp": "V"}
    }
  }
}
"""
STAGED = """\
{
  "spmd-types-profile": 2,
  "axes": ["dp", "tp"],
  "stages": {
    "dp": {
      "0 of 2": {
        "inputs": {
          "train.Stage": {
            "(x)": {"dp": "V", "tp": "S(0)"}
          }
        }
      },
      "1 of 2": {
        "parameters": {
          "train.Stage": {
            "weight": {"dp": "V", "tp": "S(1)"}
          }
        }
      }
    }
  }
}
"""


def reordered(node):
    return {k: reordered(node[k]) for k in reversed(node)} if isinstance(node, dict) else node


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(reordered(json.loads(TEXT)), indent="\t").encode(),
        TEXT.replace('["I", "V"]', '["V", "I", "V", "equal"]').replace('"R"', '["R"]').encode(),
    ],
)
def test_a_hand_edited_file_loads_and_is_written_back_sorted(tmp_path, data):
    (tmp_path / "p.json").write_bytes(data)
    files.merge_into(str(tmp_path / "p.json"), Profile())
    assert (tmp_path / "p.json").read_bytes() == TEXT.encode()


def test_adding_to_a_file_of_version_1_keeps_all_that_it_said(tmp_path):
    file = tmp_path / "p.json"
    file.write_text(TEXT)
    refined = {"parameters": {"train.Model": {"layers.*.weight": {"tp": "S(0)"}}}}
    files.merge_into(str(file), files.from_json(json.loads(STAGED) | refined))
    wanted = json.loads(TEXT.replace('"tp": "V"', '"tp": "S(0)"')) | json.loads(STAGED)
    assert json.loads(file.read_text()) == wanted
    assert files.dumps(files.from_json(json.loads(STAGED))) == STAGED


BAD = {
    "it is empty": b"",
    "it is cut short: line 6": TEXT[:130].encode(),
    "it is not JSON: line 7": TEXT.replace('"V"}', '"V",}').encode(),
    "it is not UTF-8": b"\x80\x04\x95pickle",
    "it is larger than 16 MiB": TEXT.encode() + b" " * files.LARGEST_FILE,
    "nested too deeply": b"[" * 1_000_000,
    "version 3, and this spmd-types reads up to version 2": TEXT.replace(": 1", ": 3").encode(),
    "'stages' > 'dp' > '2 of 2' must name a stage": STAGED.replace("1 of", "2 of").encode(),
    "'0 of 2' has the unknown key 'losses'": STAGED.replace("inputs", "losses").encode(),
    "'1 of 2' > 'parameters' > 'train.Stage' > 'weight' > 'tp' must be one of": (
        STAGED.replace("S(1)", "S(-1)").encode()
    ),
    "must be the number 1 or 2, not True": TEXT.replace(": 1", ": true").encode(),
    "it is not a profile": b'{"name": "something else"}',
    "merge conflict markers": TEXT.replace('  "axes', '<<<<<<< HEAD\n  "axes').encode(),
    "'tp' is given twice": TEXT.replace('"dp": "R"', '"tp": "R"').encode(),
    "did you mean 'parameters'": TEXT.replace("parameters", "paramters").encode(),
    "'layers.*.weight' > 'dp' must be one of R, I": TEXT.replace('"R"', '"S"').encode(),
    "has the axis 'pp'": TEXT.replace('"dp": "R"', '"pp": "R"').encode(),
    "must be an object keyed by axis": TEXT.replace('{"dp": "R", "tp": "V"}', "[{}]").encode(),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_by_every_command_and_kept(cli, tmp_path, cause):
    (tmp_path / "bad.json").write_bytes(BAD[cause])
    (tmp_path / "good.json").write_text(TEXT)
    (tmp_path / "train.py").write_text("raise SystemExit('it was run')")
    for command in (
        "profile show bad.json",
        "profile merge bad.json good.json",
        "profile merge good.json bad.json",
        "run --nproc 2 --record bad.json train.py",
        "check --world-size 2 --profile bad.json train.py",
    ):
        ran = cli(*command.split())
        assert (ran.status, ran.out) == (2, "")
        assert "cannot read the profile bad.json: " in ran.err and cause in ran.err
    assert (tmp_path / "bad.json").read_bytes() == BAD[cause]
    assert (tmp_path / "good.json").read_text() == TEXT


def test_a_place_that_cannot_be_written_is_refused_before_the_run(cli, tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('it was run')")
    for place, cause in {"absent/p.json": "no writable folder", ".git": "not a file"}.items():
        ran = cli("run", "--nproc", 2, "--record", place, "train.py")
        assert ran.status == 2 and cause in ran.err


def test_merge_reports_conflicts_and_show_marks_them(cli, tmp_path):
    (tmp_path / "a.json").write_text(TEXT.replace('["I", "V"]', '"I"'))
    (tmp_path / "b.json").write_text(TEXT.replace('["I", "V"]', '"V"'))
    assert cli("profile", "merge", "p.json", "a.json").status == 0
    ran = cli("profile", "merge", "p.json", "b.json", "a.json")
    assert ran.status == 1 and "`bias` of `Model` was seen as I and as V" in ran.out
    assert (tmp_path / "p.json").read_text() == TEXT
    shown = cli("profile", "show", "p.json").out
    assert '"bias": {},  # not yet known on dp; CONFLICT on tp: I and V' in shown


def test_a_link_and_its_permissions_are_kept(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.write_text(TEXT)
    real.chmod(0o640)
    link.symlink_to(real)
    files.merge_into(str(link), Profile(frozenset({"pp"})))
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert files.load(real).axes == {"dp", "pp", "tp"}


WRITERS = """
import json, multiprocessing, os, signal, sys
from spmd_types._profiles import files
from spmd_types._profiles.profile import Profile

def write(number, start):
    def die(descriptor, *_):
        if isinstance(descriptor, int):  # Half of the new file has reached the disk.
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    start.wait()
    for turn in range(10):
        if (number, turn) in ((1, 0), (4, 3), (6, 7)):
            setattr(os, "replace" if number == 4 else "fsync", die)
        entry = ("parameters", f"writer{number}", f"turn{turn}", "dp"), ["R"]
        files.merge_into(sys.argv[1], Profile.of(["dp"], [entry]))

context = multiprocessing.get_context("fork")
start = context.Barrier(8)
writers = [context.Process(target=write, args=(number, start)) for number in range(8)]
for writer in writers:
    writer.start()
for writer in writers:
    writer.join()
print(json.dumps([[writer.exitcode for writer in writers], "torch" in sys.modules]))
"""


def test_eight_writers_of_which_three_are_killed_in_mid_write(tmp_path):
    file, turns = tmp_path / "p.json", {1: 0, 4: 3, 6: 7}
    environment = {**os.environ, "PYTHONPATH": str(Path(files.__file__).parents[2])}
    command = [sys.executable, "-c", WRITERS, file]
    ran = subprocess.run(command, env=environment, capture_output=True, check=True, timeout=300)
    statuses, needs_torch = json.loads(ran.stdout)
    assert statuses == [-signal.SIGKILL * (number in turns) for number in range(8)]
    assert not needs_torch
    written = files.load(file).section("parameters")
    for number in range(8):
        finished = {f"turn{turn}": {"dp": {"R"}} for turn in range(turns.get(number, 10))}
        assert written.get(f"writer{number}", {}) == finished
    files.merge_into(str(file), Profile())
    assert {path.name for path in tmp_path.iterdir()} <= {"p.json", ".p.json.lock"}
