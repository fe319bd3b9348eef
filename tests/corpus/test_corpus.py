"""Faulty and correct programs in pairs, model-labelled.

A case has `MESH`, perhaps `GLOBAL = True`, and `step(mesh, bug)`. With the fault, the line after
`# error: CODE` must give that error. `PAIR = False` marks a program that has only a correct form.
"""

import math
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import spmd_types as spmd
from spmd_types.testing import fake_mesh, run

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))
PAIRS = [path for path in CASES if "PAIR = False" not in path.read_text()]


def check(path, bug, **options):
    case = runpy.run_path(str(path))
    torch.manual_seed(0)
    checking = spmd.typecheck(local=not case.get("GLOBAL", False), **options)
    with fake_mesh(**case["MESH"]) as mesh, checking as findings:
        case["step"](mesh, bug)
    return findings


def expected_error(path):
    lines = enumerate(path.read_text().splitlines(), 1)
    [(code, line)] = [
        (m[1], at + 1) for at, text in lines if (m := re.search(r"# error: (\w+)", text))
    ]
    return code, str(path), line


def place(diagnostic):
    return diagnostic.code, diagnostic.location.file, diagnostic.location.line


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_correct_form_passes(path):
    findings = check(path, bug=False, on_error="raise")
    assert findings.diagnostics == []
    assert findings.summary.ops_checked > 0
    assert findings.summary.parameters.verified == findings.summary.parameters.trained


@pytest.mark.parametrize("path", PAIRS, ids=lambda path: path.stem)
def test_the_fault_is_named(path):
    with pytest.raises(spmd.SpmdTypeError) as caught:
        check(path, bug=True)
    assert place(caught.value.diagnostic) == expected_error(path)


@pytest.mark.parametrize("path", PAIRS, ids=lambda path: path.stem)
def test_collecting_finds_the_fault_and_no_cascade(path):
    findings = check(path, bug=True, on_error="collect")
    assert {place(error) for error in findings.errors} == {expected_error(path)}
    verdict = findings.summary.parameters
    assert verdict.warning() is None and (verdict.verified < verdict.trained or not verdict.trained)


def faults_that_change_nothing(world, paths):
    harmless = set()
    for path in paths:
        case = runpy.run_path(path)
        sizes = case["MESH"]
        if math.prod(sizes.values()) == world.size():
            mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            results = []
            for bug in (False, True):
                torch.manual_seed(0)
                with spmd.set_current_mesh(mesh):
                    results.append(case["step"](mesh, bug))
            good, bad = results
            if all(good[k].shape == bad[k].shape and torch.allclose(good[k], bad[k]) for k in good):
                harmless.add(path)
    return harmless


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_fault_changes_the_result_on_real_ranks(ranks):
    paths = [str(path) for path in PAIRS]
    harmless = run(faults_that_change_nothing, paths, mesh={"world": ranks}, timeout=300)
    assert set.intersection(*harmless) == set()
