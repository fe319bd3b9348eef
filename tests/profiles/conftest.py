import json
from typing import NamedTuple

import pytest

from spmd_types._cli.main import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def diagnostics(self):
        return json.loads(self.out)["diagnostics"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run `spmd-types` in an empty repository."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: Ran(main(list(map(str, arguments))), *capfd.readouterr())
