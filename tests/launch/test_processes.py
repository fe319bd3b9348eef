"""The ranks as processes: what they listen on, and that they end with their parent."""

import contextlib
import linecache
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import spmd_types
from spmd_types.testing import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(spmd_types.__file__).parents[1])}
# It has no `__main__` guard, on purpose.
SCRIPT = """
import os, signal, subprocess, sys, time
from spmd_types.testing import run

signal.signal(signal.SIGINT, signal.default_int_handler)
print("started", flush=True)

def hang(mesh):
    child = subprocess.Popen(["sleep", "600"])
    os.write(1, f"{os.getppid()} {os.getpid()} {child.pid}\\n".encode())
    time.sleep(600)

run(hang, mesh={"tp": 2})
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_no_process_outlives_a_script(ending, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "started\n"
            pids = {int(pid) for _ in range(2) for pid in script.stdout.readline().split()}
            assert len(pids) == 5
            assert all(map(is_running, pids))
            script.send_signal(ending)
            assert script.wait(120) == -ending
        finally:
            script.kill()
    deadline = time.monotonic() + 120
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


def listening():
    """The address and port of each TCP socket on which this process listens."""
    links = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    tables = [table for table in map(Path, ["/proc/net/tcp", "/proc/net/tcp6"]) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]


def test_everything_listens_on_loopback():
    ranks = run(lambda mesh: (listening(), int(os.environ["MASTER_PORT"])), mesh={"dp": 2, "tp": 2})
    store = [address for address, port in listening() if int(port, 16) == ranks[0][1]]
    assert store == ["0100007F"]
    loopback = {"0100007F", "00000000000000000000000001000000"}
    for sockets, _ in ranks:
        assert sockets
        assert {address for address, _ in sockets} <= loopback


def test_a_notebook_cell_runs_and_shows_its_source(monkeypatch):
    source, cell = "def halve(mesh, n):\n    return 1 / n  # in the cell\n", "<cell-1>"
    monkeypatch.setitem(linecache.cache, cell, (len(source), None, source.splitlines(True), cell))
    namespace = {"__name__": "__main__"}
    exec(compile(source, cell, "exec"), namespace)
    assert run(namespace["halve"], 2, mesh={"tp": 2}) == [0.5, 0.5]
    with pytest.raises(ZeroDivisionError) as caught:
        run(namespace["halve"], 0, mesh={"tp": 2})
    assert "# in the cell" in caught.value.__cause__.worker_traceback


def test_what_cannot_work_on_windows_says_so(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(RuntimeError, match=r"`testing\.run` needs Linux or macOS"):
        from spmd_types.testing import run  # noqa: F401
    with (
        pytest.raises(RuntimeError, match="the audit needs Linux"),
        spmd_types.typecheck(audit=True),
    ):
        pass
