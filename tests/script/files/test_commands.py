"""`check` and `verify` leave the user's files as they were."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

IDIOMS = Path(__file__).with_name("idioms.py")
FILES = {"last.pt": "precious", "log.txt": "precious", "current/sub/model.bin": "precious"}
ROTATION = """
import os, shutil, sys, time, torch
torch.save(torch.randn(4), "last.tmp")
os.replace("last.pt", "previous.pt")
shutil.rmtree("current")
print("halfway", flush=True)
time.sleep(float(sys.argv[1]))
os.replace("last.tmp", "last.pt")
"""


def snapshot(folder):
    return {
        str(path.relative_to(folder)): (
            path.lstat().st_mtime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


@pytest.fixture
def folder(cli, tmp_path):
    for name, text in {**FILES, "rotation.py": ROTATION}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "arguments"),
    [("check --world-size 2", ["--workers"]), ("verify --nproc 2 --reference", [])],
)
def test_a_script_sees_its_writes_and_nobody_else_does(command, arguments, cli, folder):
    before = snapshot(folder)
    ran = cli(*command.split(), "--format", "json", IDIOMS, *arguments).assert_clean()
    assert snapshot(folder) == before
    assert {"last.pt", "current", "sharded"} <= set(ran.summary["held_back"])
    assert not {"last.tmp", "next", "old"} & set(ran.summary["held_back"])
    assert not any(map(os.path.isabs, ran.summary["held_back"]))
    assert ran.summary.get("matches_reference", True)


def test_check_is_killed_in_the_middle_of_a_rotation(folder, tmp_path_factory):
    before = snapshot(folder)
    scratch = tmp_path_factory.mktemp("scratch")
    with subprocess.Popen(
        [sys.executable, "-m", "spmd_types", "check", "--world-size", "2", "rotation.py", "600"],
        env={**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert "halfway\n" in process.stderr
        process.kill()
        process.stderr.read()  # It ends when the rank has.
    assert snapshot(folder) == before


def test_the_summary_names_what_was_held_back_and_the_report_is_real(cli, folder):
    ran = cli("check", "--world-size", 2, "--report", "current/report", "rotation.py", 0)
    assert "Changes to current, last.pt, previous.pt were held back; --allow-writes" in ran.out
    assert (folder / "current/report/index.html").exists()


def test_writes_can_be_allowed(cli, folder):
    ran = cli("check", "--world-size", 2, "--allow-writes", "rotation.py", 0)
    assert (folder / "previous.pt").read_text() == "precious" and "held back" not in ran.out
    assert not (folder / "current").exists()
