import json
import textwrap
from typing import NamedTuple

import pytest

from spmd_types._cli.main import main

PRELUDE = """\
import os, sys
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
import spmd_types as spmd
from spmd_types import I, P, R, S, V
"""


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def diagnostics(self):
        return json.loads(self.out)["diagnostics"]

    @property
    def codes(self):
        return [found["code"] for found in self.diagnostics]

    @property
    def summary(self):
        return json.loads(self.out)["summary"]

    def assert_clean(self):
        assert self.status == 0 and not self.diagnostics, self.err + self.out
        return self


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run `spmd-types check` in an empty repository."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: Ran(main(["check", *map(str, arguments)]), *capfd.readouterr())


@pytest.fixture
def write(tmp_path):
    def write_script(*parts, name="train.py"):
        text = PRELUDE + "".join(map(textwrap.dedent, parts))
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return text.splitlines()

    return write_script


@pytest.fixture
def check(cli, write):
    """Check a script, given in parts, with JSON output."""

    def run(*parts, options=(), world_size=4):
        write(*parts)
        return cli("--format", "json", "--world-size", world_size, *options, "train.py")

    return run
