"""`check` on whole scripts that have no types."""

import re
from pathlib import Path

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


def test_the_largest_example_with_its_annotations_stripped(cli):
    files = {
        "plain.py": Path(plain.__file__).read_text(),
        "train.py": plain.stripped((ROOT / "examples" / "llama_405b.py").read_text()),
    }
    arguments = ("--world-size", 64, "train.py", "--layers", 2, "--fault", 1)
    ran = cli("check", "--format", "json", *arguments, files=files)
    assert ran.codes == ["SPMD611"]
    assert ran.diagnostics[0]["message"].endswith("for `layers.1.mlp_norm.weight`")
    assert "on `tp`" in ran.diagnostics[0]["notes"][0]
    assert ran.summary["parameters"] == {"trained": 21, "verified": 20, "wrong": 1, "unknown": 0}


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
