"""Scripts with no annotations: recorded on a few ranks, and checked on 64, with more layers."""

import json
from pathlib import Path

import pytest

from tests.helpers import ROOT

SCRIPTS = Path(__file__).with_name("scripts")
LARGER = ["--tp", "8", "--depth", "3"]
# The ranks to record on, the arguments at 64 ranks, a fault, and what must be said of it.
CASES = {
    "data_parallel": (
        2,
        ["5"],
        ("dist.all_reduce(parameter.grad)", "pass"),
        {("SPMD201", "world", "0.weight")},
    ),
    "tensor_parallel": (
        4,
        LARGER,
        ("dist.all_reduce(grad, group=tp_group)", "pass"),
        {("SPMD204", "group_1", "CopyToShards.backward"), ("SPMD703", None, "CopyToShards")},
    ),
    "sequence_parallel": (
        4,
        LARGER,
        ("dist.all_reduce(parameter.grad, group=tp)", "pass"),
        {("SPMD201", "tp", "blocks.0.norm.weight")},
    ),
    "sharded_optimizer": (
        2,
        ["4"],
        ("dist.all_gather(slices, own_slice.detach())", "slices = [own_slice.detach()] * world"),
        {("SPMD107", "world", "layers.0.weight")},
    ),
    "contrastive": (
        2,
        [],
        ("dist.all_reduce(stacked)", "pass"),
        {("SPMD204", "world", "GatherFeatures.backward"), ("SPMD703", None, "GatherFeatures")},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_script_passes_at_scale_and_its_fault_is_named(cli, tmp_path, name):
    ranks, arguments, fault, wanted = CASES[name]
    script = SCRIPTS / f"{name}.py"
    source = script.read_text()
    assert "spmd" not in source and source.count(fault[0]) == 1
    recorded = cli("run", "--nproc", ranks, "--record", "p.json", "--format", "json", script)
    assert (recorded.status, recorded.diagnostics) == (0, []), recorded.err
    page = (ROOT / "docs" / "profiles.md").read_text()
    if name == "data_parallel":
        assert page.split("```text\n")[1].split("```")[0] in cli("profile", "show", "p.json").out

    options = ["--world-size", 64, "--profile", "p.json", "--format", "json", "--ranks", 63]
    passed = cli("check", *options, script, *arguments)
    assert (passed.status, passed.diagnostics) == (0, []), passed.err
    summary = json.loads(passed.out)["summary"]
    # What builds the model and the data comes before any type.
    assert summary["ops_checked"] > 150 and summary["ops_unverified"] < 30, summary
    assert summary["unverified"] == []

    (tmp_path / "moved.py").write_text(source.replace(*fault))
    refused = cli("check", *options, "--steps", 2, "moved.py", *arguments)
    found = {(each["code"], each["axis"]): each["message"] for each in refused.diagnostics}
    assert refused.status == 1 and found.keys() == {each[:2] for each in wanted}, refused.out
    assert all(subject in found[code, axis] for code, axis, subject in wanted), found


def test_each_stage_of_a_verified_pipeline_has_its_own_types(cli, tmp_path):
    script, json_format = SCRIPTS / "pipeline.py", ["--format", "json"]
    cli("verify", "--nproc", 4, "--record", "p.json", *json_format, script).assert_clean()
    stages = json.loads((tmp_path / "p.json").read_text())["stages"]["pp"]
    mix = {
        name: each["parameters"]["__main__.Stage"]["mix.weight"] for name, each in stages.items()
    }
    assert not any("variables" in each for each in stages.values())
    assert mix == {"0 of 2": {"pp": "V", "tp": "I"}, "1 of 2": {"pp": "V", "tp": "S(0)"}}
    assert "# Stage 1 of 2 on pp: __main__.Stage, once" in cli("profile", "show", "p.json").out

    options = ["--profile", "p.json", "--steps", 1, *json_format]
    passed = cli("check", "--world-size", 16, *options, script, "--tp", 8)
    # The target goes through no module, so nothing says that the ranks of `tp` share it.
    assert (passed.status, passed.codes) == (0, ["SPMD706"]), passed.out
    assert passed.summary["ops_checked"] > 40 and not passed.summary["ops_unverified"]
    # The fault is in the last of three stages. The two that were recorded differ on the middle's.
    (tmp_path / "moved.py").write_text(script.read_text().replace("mix(shared)", "mix(x)"))
    refused = cli("check", "--world-size", 6, "--ranks", "0,2,4", *options, "moved.py")
    assert sorted(refused.codes) == ["SPMD102", "SPMD705", "SPMD706"], refused.out


UNPROVEN = {
    "unequal replicas": ("manual_seed(0)", "manual_seed(dist.get_rank())", 1),
    "a parameter that learns nothing": (".square().mean()", ".square().mean() * 0", 0),
}


@pytest.mark.parametrize("name", UNPROVEN)
def test_verify_records_nothing_that_it_has_not_proved(cli, tmp_path, name):
    *change, status = UNPROVEN[name]
    (tmp_path / "train.py").write_text((SCRIPTS / "data_parallel.py").read_text().replace(*change))
    (tmp_path / "p.json").write_text(before := '{"spmd-types-profile": 1, "axes": []}')
    ran = cli("verify", "--nproc", 2, "--steps", 1, "--record", "p.json", "train.py")
    assert ran.status == status and "nothing was added to p.json" in ran.err, ran.out
    assert (tmp_path / "p.json").read_text() == before


def test_a_run_that_drifts_is_refused_and_leaves_the_file_alone(cli, tmp_path):
    source = (SCRIPTS / "data_parallel.py").read_text()
    (tmp_path / "train.py").write_text(source.replace(*CASES["data_parallel"][2]))
    before = '{"spmd-types-profile": 1, "axes": []}'
    (tmp_path / "p.json").write_text(before)
    ran = cli("run", "--nproc", 2, "--record", "p.json", "train.py")
    assert ran.status == 1 and "nothing was added to p.json" in ran.err
    assert "error[SPMD702]: the copies of `0.weight` start equal on `world`" in ran.out
    assert "optimizer.step()" in ran.out
    assert (tmp_path / "p.json").read_text() == before


def test_a_configuration_finds_its_profile_from_any_folder(cli, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group()\n"
        "model = torch.nn.Linear(2, 2, bias=False)\n"
        "model(torch.randn(2)).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
    )
    parameters = {"torch.nn.modules.linear.Linear": {"weight": {"world": "R"}}}
    profile = {"spmd-types-profile": 1, "axes": ["world"], "parameters": parameters}
    (tmp_path / "p.json").write_text(json.dumps(profile))
    entry = 'name = "dp"\nscript = "train.py"\nworld-size = 8\nprofile = "p.json"'
    (tmp_path / "pyproject.toml").write_text(f"[[tool.spmd-types.check]]\n{entry}")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert [each["code"] for each in cli("check", "--format", "json").diagnostics] == ["SPMD201"]
