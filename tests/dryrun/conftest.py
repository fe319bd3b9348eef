import textwrap

import pytest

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


@pytest.fixture
def cli(cli):
    """Run `spmd-types check`."""
    return lambda *arguments: cli("check", *arguments)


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
