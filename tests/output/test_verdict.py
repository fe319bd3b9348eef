"""How every format shows the account of the trained parameters."""

import argparse
import json

import pytest

from spmd_types._cli.finish import finish
from spmd_types._core.diagnostics.findings import Summary
from spmd_types._core.diagnostics.locations import Location
from spmd_types._core.diagnostics.verdict import Doubt, ParameterVerdict, Standing, Verdict

VERIFIED = ParameterVerdict("a", Standing.VERIFIED, distance=1e-7)
WRONG = ParameterVerdict("b", Standing.WRONG, code="SPMD201", distance=float("inf"))
UNKNOWN = [
    ParameterVerdict(name, Standing.UNKNOWN, Doubt("why", "do this", Location("train.py", 1)))
    for name in "cd"
]


@pytest.fixture
def finished(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(parameters, form="text", config="", script="pass", fail_on=None):
        (tmp_path / "pyproject.toml").write_text(f"[tool.spmd-types]\n{config}")
        (tmp_path / "train.py").write_text(script + "\n")
        options = argparse.Namespace(format=form, fail_on=fail_on, config=None)
        status = finish([], Summary(3, 0, ()), options, verdict=Verdict(tuple(parameters), 2))
        return status, capsys.readouterr().out

    return run


def test_text_ends_with_the_verdict(finished):
    status, out = finished([VERIFIED])
    assert status == 0
    assert out.splitlines()[-2:] == ["No findings.", "1 trained parameter on 2 ranks: 1 verified."]


def test_unknown_parameters_give_one_warning(finished):
    status, out = finished([VERIFIED, *UNKNOWN])
    assert status == 0
    assert out.startswith("warning[SPMD706]: `c` and `d` could not be verified")
    assert out.endswith(
        "Found 1 warning.\n3 trained parameters on 2 ranks: 1 verified, 2 unknown.\n"
    )
    assert finished(UNKNOWN, fail_on="warning")[0] == 1


@pytest.mark.parametrize(
    "hidden", [{"config": 'ignore = ["SPMD706"]'}, {"script": "pass  # spmd: ignore[SPMD706]"}]
)
def test_hiding_the_warning_does_not_hide_the_doubt(finished, hidden):
    assert finished(UNKNOWN, **hidden)[1].splitlines()[1:] == [
        "Not every parameter was verified (1 suppressed).",
        "2 trained parameters on 2 ranks: 2 unknown.",
    ]


def test_json_and_sarif_count_and_list_them(finished):
    parameters = [VERIFIED, WRONG, *UNKNOWN]
    summary = json.loads(finished(parameters, "json")[1])["summary"]
    assert summary["parameters"] == {"trained": 4, "verified": 1, "wrong": 1, "unknown": 2}
    keys = "name", "standing", "code", "distance", "reason", "remedy", "file", "line"
    assert [[each[key] for key in keys] for each in summary["trained_parameters"][:3]] == [
        ["a", "verified", None, 1e-7, None, None, None, None],
        ["b", "wrong", "SPMD201", None, None, None, None, None],
        ["c", "unknown", None, None, "why", "do this", "train.py", 1],
    ]
    sarif = json.loads(finished(parameters, "sarif")[1])
    assert sarif["runs"][0]["properties"]["summary"] == summary
