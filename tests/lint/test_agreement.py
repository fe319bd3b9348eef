"""What the linter calls an error, the runtime checker refuses too."""

import ast
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import spmd_types as spmd
from spmd_types._lint.linter import lint_file, lint_source
from spmd_types._lint.source.reading import Source
from spmd_types.testing import fake_mesh

CASES = sorted((Path(__file__).parents[1] / "corpus" / "cases").glob("*.py"))


def errors(findings):
    return [found for found in findings if found.severity == "error"]


FLAGGED = [path for path in CASES if errors(lint_file(str(path)))]


def test_the_linter_finds_faults_in_the_corpus():
    assert len(FLAGGED) >= 8


@pytest.mark.parametrize("path", FLAGGED, ids=lambda path: path.stem)
def test_errors_in_the_corpus_are_the_checkers_too(path):
    case = runpy.run_path(str(path))
    with (
        fake_mesh(**case["MESH"]) as mesh,
        pytest.raises(spmd.SpmdTypeError) as raised,
        spmd.typecheck(local=not case.get("GLOBAL", False)),
    ):
        case["step"](mesh, True)
    refused, first = raised.value.diagnostic, errors(lint_file(str(path)))[0]
    assert (first.code, first.location.line) == (refused.code, refused.location.line)


class WithoutTheFault(ast.NodeTransformer):
    def visit_Name(self, node):
        return ast.Constant(False) if node.id == "bug" else node


def test_the_correct_forms_have_no_errors():
    for path in CASES:
        text = ast.unparse(WithoutTheFault().visit(ast.parse(path.read_text())))
        assert not errors(lint_source(Source(path.name, text))), path.name


VARIABLES = st.sampled_from("abc")
TYPES = st.sampled_from(["spmd.R", "spmd.I", "spmd.V", "spmd.P"])
LINES = st.sampled_from(
    [
        "{0} = {1} + {2}",
        "{0} = {1} * {2}",
        "{0} = {1} / {2}",
        "{0} = {1} @ {2}",
        "{0} = {1} * 2",
        "{0} = {1} - 1",
        "{0} = {1}",
        "{0} = {1}.t()",
        "{0} = {1}.tanh()",
        "{0} = {1}.detach()",
        "{0} = torch.nn.functional.linear({1}, {2}, {0}[0])",
        "{0} = torch.stack([{1}, {2}]).sum(0)",
        "{0} = {1} if flag else {2}",
        "{0} += {1}.clone()",
        "{0}.mul_({1}.clone())",
        "{0}.copy_({1}.clone())",
        "{0}[0] = {1}[1]",
        "{0} = spmd.all_reduce({1}, 'tp', dst=spmd.R)",
        "{0} = spmd.all_reduce({1}, 'dp', src=spmd.V, dst=spmd.I)",
        "{0} = spmd.reinterpret({1}, tp, src=spmd.V, dst=spmd.P)",
        "{0} = spmd.convert({1}, 'tp', src=spmd.R, dst=spmd.P)",
        "{0} = spmd.convert({1}, 'tp', src=spmd.I, dst=spmd.R)",
        "{0} = spmd.all_gather({1}, tp, dst=spmd.R)[0]",
        "{0} = twice({1})",
        "total({0}, tp)",
        "dist.all_reduce({0}, group=tp)",
        "dist.all_reduce({0})",
        "spmd.assert_type({0}, {{'tp': {3}}})",
    ]
)
STATEMENTS = st.builds(
    str.__add__,
    st.sampled_from(["", "", "", "if flag: ", "for _ in range(2): "]),
    st.builds(str.format, LINES, VARIABLES, VARIABLES, VARIABLES, TYPES),
)
PROGRAM = """\
import torch, torch.distributed as dist, spmd_types as spmd
def twice(x): return x + x
def total(x, group): dist.all_reduce(x, group=group)
def step(mesh, flag):
    tp = mesh.get_group("tp")
    a = spmd.assert_type(torch.randn(2, 2), {{"dp": spmd.V, "tp": {}}})
    b = spmd.assert_type(torch.randn(2, 2), {{"dp": spmd.V, "tp": {}}})
    c = spmd.assert_type(torch.randn(2, 2), {{"dp": spmd.R, "tp": {}}})
    {}
"""


@pytest.fixture(scope="module")
def mesh():
    with fake_mesh(dp=2, tp=2) as mesh:
        yield mesh
    assert not dist.is_initialized()


@settings(max_examples=250)
@given(TYPES, TYPES, TYPES, st.lists(STATEMENTS, min_size=1, max_size=5))
def test_errors_in_random_programs_are_the_checkers_too(mesh, a, b, c, statements):
    text = PROGRAM.format(a, b, c, "\n    ".join(statements))
    found = errors(lint_source(Source("random.py", text)))
    if found:
        names = {}
        exec(compile(text, "random.py", "exec"), names)
        with pytest.raises(spmd.SpmdTypeError) as raised, spmd.typecheck(), torch.no_grad():
            names["step"](mesh, True)
        lines = [each.location.line for each in found]
        is_in_helper = min(lines) <= 3
        assert is_in_helper or raised.value.diagnostic.location.line <= min(lines)
