import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import spmd_types as spmd
from spmd_types._cli.main import main
from spmd_types.testing import fake_mesh
from tests.helpers import ROOT

EXAMPLES = ROOT / "examples"


class Written:
    """A report, read back from its files."""

    def __init__(self, folder, status=None):
        self.folder, self.status = Path(folder), status

    @property
    def data(self):
        page = (self.folder / "index.html").read_text("utf-8")
        return json.loads(page.partition('id="data">')[2].partition("</script>")[0])

    @property
    def view(self):
        return self.data["views"][0]

    @property
    def trace(self):
        return json.loads((self.folder / "trace.json").read_text())

    @property
    def snapshot(self):
        return pickle.loads((self.folder / "memory.pickle").read_bytes())

    @property
    def codes(self):
        return [found["code"] for found in self.data["diagnostics"]]

    def names(self, kind):
        """Of the trace's processes or threads."""
        named = (e for e in self.trace["traceEvents"] if e["name"] == f"{kind}_name")
        return {(e["pid"], e["tid"]): e["args"]["name"] for e in named}

    def events(self, *threads, pid=1):
        """Those of the trace, each with the name of its thread."""
        names = self.names("thread")
        spans = (e for e in self.trace["traceEvents"] if e["ph"] == "X" and e["pid"] == pid)
        named = (e | {"thread": names[pid, e["tid"]]} for e in spans)
        return [e for e in named if e["thread"] in threads]


@pytest.fixture(scope="session")
def written():
    return Written


@pytest.fixture(scope="session")
def command(tmp_path_factory):
    """Run `check` or `run` with a report."""

    def run(name, *arguments):
        folder = tmp_path_factory.mktemp("report")
        return Written(folder, main([name, "--report", str(folder), *map(str, arguments)]))

    return run


@pytest.fixture(scope="session")
def faulty(command):
    fault = ["--forget", "layers.1.mlp_norm.weight"]
    return command("check", "--world-size", 8, EXAMPLES / "transformer.py", *fault)


@pytest.fixture(scope="session")
def llama(command):
    """The 405B example with fewer layers, one of them faulty."""
    script = [EXAMPLES / "llama_405b.py", "--layers", 8, "--fault", 5]
    return command(
        "check", "--world-size", 16384, "--ranks", 0, "--hardware", "memory_gib=40", *script
    )


@pytest.fixture
def report_of(tmp_path):
    """Report on `body(mesh)`, as one rank of a fake mesh."""

    def run(body, hardware=None, **sizes):
        options = {"on_error": "collect", "report": tmp_path / "report", "hardware": hardware}
        with fake_mesh(**sizes or {"tp": 4}) as mesh, spmd.typecheck("permissive", **options):
            body(mesh)
        return Written(tmp_path / "report")

    return run


@pytest.fixture(scope="session")
def python():
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
