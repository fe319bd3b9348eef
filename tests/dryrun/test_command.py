"""Options, configurations, output and exit codes."""

import os
import pty
import subprocess
import sys

import pytest

from tests.helpers import ROOT

MESH = """
    mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=("tp",))
    x = spmd.assert_type(torch.randn(4, 8, device="cuda"), {"tp": S(1)})
    x.relu()
"""
TRAINING = """
    weights = [spmd.assert_type(nn.Parameter(torch.randn(4, 8)), {"tp": S(1)}) for _ in "ab"]
    optimizers = [torch.optim.SGD([weight]) for weight in weights]
    for step in range(100):
        for name, weight, optimizer in zip("ab", weights, optimizers):
            print(f"{name}{step}")
            spmd.assert_type((x * weight).sum(), P).backward()
            optimizer.step()
"""


def test_all_errors_are_collected_and_output_is_kept_apart(cli, write):
    lines = write(
        MESH, 'print("hello")\nspmd.assert_type(x.sum(), P).exp()\nspmd.assert_type(x, R)'
    )
    ran = cli("--format", "json", "--world-size", 2, "train.py")
    found = [(each["code"], each["file"], each["line"]) for each in ran.diagnostics]
    assert found == [("SPMD103", "train.py", len(lines) - 1), ("SPMD001", "train.py", len(lines))]
    assert (ran.status, ran.err) == (1, "hello\n")


@pytest.mark.parametrize(
    ("option", "line", "code"),
    [("--global", "x.softmax(1)", "SPMD302"), ("--strict", "x + torch.randn(8)", "SPMD101")],
)
def test_stricter_options(check, option, line, code):
    check(MESH, line).assert_clean()
    assert check(MESH, line, options=[option]).codes == [code]


def test_the_scripts_own_block_is_strict(check):
    assert check(MESH, "with spmd.typecheck(): x + torch.randn(8)").codes == ["SPMD101"]


@pytest.mark.parametrize(("on_error", "codes"), [("warn", ["SPMD001"]), ("collect", [])])
def test_a_block_keeps_its_findings_only_if_it_collects_them(check, on_error, codes):
    script = f"with spmd.typecheck(on_error={on_error!r}): spmd.assert_type(x, R)"
    assert check(MESH, script).codes == codes


@pytest.mark.parametrize(("options", "seen"), [((), "a0 b0 a1 b1"), (("--steps", 1), "a0 b0")])
def test_it_stops_once_every_optimizer_has_made_its_steps(check, options, seen):
    assert check(MESH, TRAINING, options=options).assert_clean().err.split() == seen.split()


@pytest.mark.parametrize(("every", "seen", "gaps"), [(3, "a a a b a a a b", 0), (99, "a " * 33, 1)])
def test_it_waits_a_while_for_an_optimizer_that_steps_less_often(check, every, seen, gaps):
    seldom = f"""if name == "b" and (step + 1) % {every}: continue
            print(name)"""
    ran = check(MESH, TRAINING.replace('print(f"{name}{step}")', seldom), options=["--no-infer"])
    assert (ran.status, ran.codes) == (0, ["SPMD706"] * gaps)
    assert ran.err.split() == seen.split()
    assert sum("only 0 of 2 steps" in each["reason"] for each in ran.summary["unverified"]) == gaps


def test_a_module_with_arguments(cli, write):
    write(MESH, "print(__name__, sys.argv[1:])", name="package/train.py")
    ran = cli("--format", "json", "--world-size", 2, "-m", "package.train", "--steps", "x y")
    assert ran.assert_clean().err == "__main__ ['--steps', 'x y']\n"


@pytest.mark.parametrize(
    ("ending", "said"),
    [("sys.exit(3)", "exited with status 3"), ("os._exit(4)", "exited with status 4")],
)
def test_a_script_that_gives_up(check, ending, said):
    ran = check(MESH, ending)
    assert (ran.status, ran.summary["failed"]) == (2, True) and said in ran.err


def test_a_failure_shows_the_scripts_own_traceback(check):
    ran = check(MESH, "spmd.assert_type(x, R)\nF.linear(x, torch.randn(300, 300))")
    assert (ran.status, ran.codes) == (2, ["SPMD001"])
    assert "F.linear(x, torch.randn(300, 300))" in ran.err and "RuntimeError" in ran.err
    assert str(ROOT / "spmd_types") not in ran.err


def test_a_run_that_checks_nothing_fails(check):
    script = """
        mesh = init_device_mesh("cuda", (4,), mesh_dim_names=("dp",))
        nn.Linear(2, 2)(torch.ones(2) + 1).sum().backward()
    """
    ran = check(script)
    assert (ran.status, ran.codes) == (1, ["SPMD701"])
    assert "declared no type" in ran.diagnostics[0]["message"]
    assert "one rank" in check(MESH, world_size=1).diagnostics[0]["message"]


def test_suppressions_are_unused_only_where_the_line_ran(cli, write):
    script = """
        spmd.assert_type(x, R)  # spmd: ignore[SPMD001]
        if len(sys.argv) > 1:
            x.exp()  # spmd: ignore[SPMD103]
        x.exp()  # spmd: ignore[SPMD302, SPMD504]
        x.exp()  # spmd: ignore[SPMD103]
    """
    lines = write(MESH, script)
    ran = cli("--format", "json", "--world-size", 2, "train.py")
    assert [(each["code"], each["line"]) for each in ran.diagnostics] == [("SPMD502", len(lines))]
    assert (ran.status, ran.summary["suppressed"]) == (0, 1)


def test_named_configurations(cli, write, tmp_path, monkeypatch):
    write(MESH, "x.softmax(int(sys.argv[1]))", name="src/train.py")
    entry = '[[tool.spmd-types.check]]\nscript = "src/train.py"\nglobal = true\n'
    (tmp_path / "pyproject.toml").write_text(
        f'{entry}name = "rows"\nworld-size = 2\nargs = ["0"]\n'
        f'{entry}name = "columns"\nworld-size = 8\nargs = ["1"]\nranks = [5]\n'
    )
    monkeypatch.chdir("src")
    ran = cli("--format", "json")
    runs = [(run["name"], run["world_size"], run["ranks"]) for run in ran.summary["runs"]]
    assert runs == [("rows", 2, [0]), ("columns", 8, [5])]
    assert ran.codes == ["SPMD302"] and "`columns`" in ran.diagnostics[0]["notes"][-1]
    assert cli("--name", "rows").out.startswith("rows: rank 0 of 2")
    assert "did you mean `rows`" in cli("--name", "row").err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "name a script"),
        ("train.py", "--world-size"),
        ("--world-size 0 train.py", "must be from 1"),
        ("--world-size 2 absent.py", "no script absent.py"),
        ("--world-size 2 --steps 0 train.py", "at least 1"),
        ("--world-size 2 --ranks 2 train.py", "no rank 2"),
        ("--world-size 2 --ranks 1-0 train.py", "a list such as"),
        ("--world-size 4096 --ranks all train.py", "at most 1024"),
    ],
)
def test_bad_usage(cli, write, arguments, said):
    write(MESH)
    ran = cli(*arguments.split())
    assert (ran.status, ran.out) == (2, "") and said in ran.err


def test_progress_on_a_terminal(cli, write, monkeypatch):
    write(MESH, TRAINING)
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setenv("TERM", "xterm")
        assert cli("--world-size", 2, "train.py").status == 0
        shown = b""
        while not shown.endswith(b"\x1b[K\r"):
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"rank 0, step 2 of 2: backward" in shown


def test_the_command_itself_does_not_load_torch():
    code = "import sys, spmd_types._cli.commands.check, spmd_types._dryrun.job as job; "
    subprocess.run(
        [sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True, cwd=ROOT
    )


def test_a_fault_in_one_layer_of_llama_is_named(cli):
    example = ROOT / "examples" / "llama_405b.py"
    options = "--format json --world-size 16384 --global --strict --steps 1 --ranks 9999"
    ran = cli(*options.split(), example, "--layers", 3, "--fault", 1)
    (found,) = ran.diagnostics
    assert found["code"] == "SPMD201" and "`layers.1.mlp_norm.weight`" in found["message"]
    assert example.read_text().splitlines()[found["line"] - 1].strip() == "optimizer.step()"
