"""`check` on whole scripts that have no types."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.infer import plain

EXAMPLE = ROOT / "examples" / "ddp.py"


def test_the_manual_shows_what_is_found(cli, monkeypatch):
    page = (ROOT / "docs" / "inference.md").read_text()
    command, shown = re.search(r"\$ spmd-types (.*?)\n(.*?)```", page, re.S).groups()
    monkeypatch.chdir(ROOT)
    ran = cli(*command.split())
    assert ran.status == 1 and shown in ran.out
    assert "5 trained parameters on 512 ranks: 4 verified, 1 wrong." in ran.out


def test_it_can_be_turned_off_and_says_when_ranks_are_lacking(cli):
    for option, says in (("--no-infer", "has no type"), ("--ranks=0", "--ranks leaves out")):
        ran = cli("check", "--format", "json", "--world-size", 8, option, EXAMPLE, "--fault")
        assert (ran.status, ran.codes) == (0, ["SPMD706"])
        assert says in ran.diagnostics[0]["notes"][0]


def stripped(example):
    source = (ROOT / "examples" / example).read_text()
    return {"plain.py": Path(plain.__file__).read_text(), "train.py": plain.stripped(source)}


def test_the_largest_example_with_its_annotations_stripped(cli, tmp_path):
    arguments = ("--record", "p.json", "--world-size", 64, "train.py", "--layers", 2, "--fault", 1)
    ran = cli("check", "--format", "json", *arguments, files=stripped("llama_405b.py"))
    assert ran.codes == ["SPMD611"]
    assert ran.diagnostics[0]["message"].endswith("for `layers.1.mlp_norm.weight`")
    assert "on `tp`" in ran.diagnostics[0]["notes"][0]
    assert ran.summary["parameters"] == {"trained": 21, "verified": 20, "wrong": 1, "unknown": 0}
    assert "did not pass" in ran.err and not (tmp_path / "p.json").exists()


def test_the_stripped_types_are_recorded_and_can_be_pinned(cli, tmp_path):
    options = ("--format", "json", "--world-size", 64)
    script = ("train.py", "--layers", 1)
    files = stripped("llama_405b.py")
    cli("check", *options, "--record", "p.json", *script, files=files).assert_clean()
    profile = json.loads((tmp_path / "p.json").read_text())
    on_tp = {
        "R": "norm.weight attention_norm.weight mlp_norm.weight",
        "S(0)": "head wq wk wv gate up",
        "S(1)": "embedding wo down",
    }
    found = profile["parameters"]["__main__.Llama"]
    assert {name.removeprefix("layers.*."): types for name, types in found.items()} == {
        name: {"dp": "R", "tp": kind} for kind, names in on_tp.items() for name in names.split()
    }
    shown = cli("profile", "show", "p.json").out
    for wanted in (
        'spmd.assert_type(tokens, {"dp": S(0), "tp": R})',
        "src=S(1), dst=R)\nclass Gather",
        "src=P, dst=S(1))\nclass Scatter",
        "src=S(2), dst=S(1))\nclass Exchange",
    ):
        assert wanted in shown
    refused = cli("check", *options, "--profile", "p.json", "--ranks", 0, *script, "--fault", 0)
    assert refused.codes == ["SPMD201"] and "mlp_norm" in refused.diagnostics[0]["message"]


@pytest.mark.parametrize("option", ["--no-infer", "--strict", "--world-size=1"])
def test_recording_needs_inference(cli, option):
    ran = cli("check", "--record", "p.json", "--world-size", 2, option, EXAMPLE)
    assert ran.status == 2 and "--record writes what is inferred" in ran.err


SHUFFLED = """
import torch
from torch.utils.data import DistributedSampler

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for index in DistributedSampler(range(1_200_000)):
    model(torch.tensor([[float(index)]])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_shuffle_that_is_not_computed_is_not_taken_for_one_batch(cli):
    ran = cli("check", "--format", "json", "--world-size", 2, "a.py", files={"a.py": SHUFFLED})
    assert ran.codes == ["SPMD706"] and "shuffle" in ran.diagnostics[0]["notes"][0]


def test_the_step_at_which_the_script_is_stopped_is_judged(cli):
    source = EXAMPLE.read_text()
    assert source.count("optimizer.zero_grad()") == 1
    files = {"a.py": source.replace("optimizer.zero_grad()", "pass")}
    ran = cli("check", "--format", "json", "--world-size", 2, "a.py", files=files)
    assert ran.codes == ["SPMD611"] and "last update" in ran.diagnostics[0]["notes"][0]
