import re
import textwrap

import pytest

from spmd_types._lint.linter import lint_source
from spmd_types._lint.source.reading import Source

IMPORTS = (
    "import os, sys, pytest, torch, torch.distributed as dist, torch.nn.functional as F, "
    "torch.distributed._functional_collectives as funcol, spmd_types as spmd; "
    "from spmd_types import I, P, R, S, V, assert_type; from elsewhere import unknown\n"
)


@pytest.fixture(scope="session")
def lint():
    def run(code, imports=IMPORTS):
        return lint_source(Source("example.py", imports + textwrap.dedent(code)))

    return run


@pytest.fixture(scope="session")
def expect(lint):
    """The findings must be exactly those that comments such as `# error 103` call for."""

    def run(code, imports=IMPORTS):
        wanted = [
            (number, severity, f"SPMD{digits}")
            for number, line in enumerate((imports + code).split("\n"), 1)
            for severity, digits in re.findall(r"# (error|warning) (\d{3})", line)
        ]
        found = lint(code, imports)
        assert [(each.location.line, each.severity, each.code) for each in found] == wanted

    return run
