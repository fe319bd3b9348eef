"""Which files are read, what is reported, and how the command ends."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

IMPORT = "import torch.distributed as dist\n"
CLEAN = IMPORT + "dist.all_reduce(x)\n"
ERROR = IMPORT + "dist.all_reduce(x, async_op=True)\n"
WARNING = IMPORT + "dist.isend(x, 1)\n"


def linted(cli, *arguments, files):
    ran = cli("lint", "--format", "json", *arguments, files=files)
    return [(each["file"], each["line"], each["code"]) for each in ran.diagnostics]


def files_with_findings(cli, *arguments, files):
    return [file for file, _, _ in linted(cli, *arguments, files=files)]


def table(text):
    return {"pyproject.toml": "[tool.spmd-types]\n" + text}


@pytest.mark.parametrize(
    ("text", "options", "status"),
    [(CLEAN, [], 0), (ERROR, [], 1), (WARNING, [], 0), (WARNING, ["--fail-on", "warning"], 1)],
)
def test_exit_status(cli, text, options, status):
    assert cli("lint", *options, files={"a.py": text}).status == status


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["lint", "missing.py"], "no such file or folder: missing.py"),
        (["lint"], "no Python file"),
        (["lint", "--format", "xml"], "invalid choice"),
        (["lint", "--config", "missing.toml"], "cannot read"),
        ([], "COMMAND"),
    ],
)
def test_bad_usage(cli, arguments, words):
    ran = cli(*arguments)
    assert (ran.status, ran.out) == (2, "")
    assert words in ran.err


def test_a_syntax_error_does_not_stop_the_rest(cli):
    found = linted(cli, files={"a.py": "\ndef f(:", "b.py": ERROR})
    assert found == [("a.py", 2, "SPMD501"), ("b.py", 2, "SPMD505")]


def test_ignored_files_and_environments_are_skipped(cli):
    names = [
        "a.py",
        "build/a.py",
        "x_gen.py",
        "src/keep_gen.py",
        "src/local.py",
        "env/a.py",
        "notes.txt",
    ]
    files = dict.fromkeys(names, ERROR) | {
        ".gitignore": b"\xef\xbb\xbf/build/\r\n*_gen.py\r\n!\r\n",
        "src/.gitignore": "!keep_gen.py\nlocal.py\n",
        "env/pyvenv.cfg": "",
    }
    assert files_with_findings(cli, files=files) == ["a.py", "src/keep_gen.py"]
    assert files_with_findings(cli, "src", files={"src/b_gen.py": ERROR}) == ["src/keep_gen.py"]
    assert files_with_findings(cli, "build", "x_gen.py", files={}) == ["build/a.py", "x_gen.py"]


def test_a_file_is_read_once_and_links_do_not_loop(cli, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.py").symlink_to("nowhere")
    assert files_with_findings(cli, ".", "a.py", "./a.py", files={"a.py": ERROR}) == ["a.py"]


def test_configuration(cli, monkeypatch):
    files = dict.fromkeys(["a.py", "src/a.py", "src/old/a.py", "src/b_test.py"], ERROR) | table(
        'paths = ["src"]\nexclude = ["old/"]\nper-file-ignores = {"*_test.py" = ["SPMD505"]}'
    )
    assert files_with_findings(cli, files=files) == ["src/a.py"]
    assert cli("lint", "src/old/a.py").status == 0
    monkeypatch.chdir("src")
    assert files_with_findings(cli, files={}) == ["a.py"]


def test_options_override_the_configuration(cli):
    files = {"a.py": WARNING} | table('format = "github"\nfail-on = "warning"')
    ran = cli("lint", files=files)
    assert (ran.status, ran.out[:9]) == (1, "::warning")
    ran = cli("lint", "--format", "text", "--fail-on", "error")
    assert (ran.status, ran.out[:8]) == (0, "warning[")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("exlude = []", "did you mean `exclude`?"),
        ('exclude = "old"', "must be a list"),
        ('ignore = ["SPMD999"]', "`tool.spmd-types.ignore[0]` must be a code"),
        ("format = ", "pyproject.toml"),
        ('[[tool.spmd-types.check]]\nname = "a"\nscript = "a.py"', "needs the key `world-size`"),
    ],
)
def test_mistakes_in_the_configuration(cli, text, words):
    ran = cli("lint", files={"a.py": CLEAN} | table(text))
    assert (ran.status, ran.out) == (2, "")
    assert words in ran.err


@pytest.mark.parametrize(
    ("code", "left"),
    [
        ("dist.irecv(x)  # spmd: ignore[SPMD505]", []),
        ("dist.irecv(x)  # noqa  #spmd:ignore[spmd103, spmd505] as it is flushed later", []),
        ("# spmd: ignore[SPMD505]\ndist.irecv(x)", []),
        ("dist.irecv(\n    x,\n)  # spmd: ignore[SPMD505]", []),
        ("dist.irecv(x)  # spmd: ignore[SPMD505]\ndist.irecv(x)", [(3, "SPMD505")]),
        ("dist.irecv('# spmd: ignore[SPMD505]')", [(2, "SPMD505")]),
        ("dist.irecv(x)  # spmd: ignore", [(2, "SPMD505"), (2, "SPMD502")]),
        ("x = 1  # spmd: ignore[SPMD505]", [(2, "SPMD502")]),
        ("x = 1  # spmd: ignore[SPMD999]", [(2, "SPMD502")]),
        ("x = f(x)  # spmd: ignore[SPMD103]", []),
        ("def f(:  # spmd: ignore[SPMD501]", [(2, "SPMD501")]),
        ("x = 1  # spmd: ignore[SPMD505]\nx = = 1", [(3, "SPMD501")]),
    ],
)
def test_suppressions(cli, code, left):
    assert [each[1:] for each in linted(cli, files={"a.py": IMPORT + code})] == left


def test_the_linter_runs_neither_torch_nor_the_file(tmp_path):
    (tmp_path / "a.py").write_text("open('ran', 'w')\n" + ERROR)
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "spmd_types", "lint"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert (ran.returncode, ran.stdout.splitlines()[-1]) == (1, "Found 1 error.")
    assert "spmd_types._lint.types.flow" in imported
    assert "torch" not in imported
    assert not (tmp_path / "ran").exists()
