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
    """Run `spmd-types` in an empty repository, after writing the files given."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(*arguments, files=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return Ran(status, *capfd.readouterr())

    return run
