"""What `verify` costs.

python benchmarks/verify.py scripts NPROC SCRIPT ...     wall time against plain torchrun
python benchmarks/verify.py growth [MILLIONS ...]        a DDP transformer of each size, on 2 ranks
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = int(os.environ.get("ROUNDS", "3"))
WIDTH = 1024
MILLIONS_PER_LAYER = 12 * WIDTH**2 / 1e6
VERIFY = (sys.executable, "-m", "spmd_types", "verify", "--fail-on", "warning", "--nproc")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1")


def memory_of(pid):
    """Bytes that a process and its descendants hold, counting shared pages once. Linux only."""
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
        lists = (each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(map(memory_of, " ".join(lists).split()))
    return 0


def measured(*command, watches_memory=False):
    """Seconds, and the peak of memory."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            ["timeout", "1800", *map(str, command)],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
        )
        while watches_memory and process.poll() is None:
            peak = max(peak, memory_of(process.pid))
            time.sleep(0.25)
        if process.wait():
            output.seek(0)
            sys.exit(output.read())
        return time.perf_counter() - began, peak


def scripts(nproc, *paths):
    for path in map(os.path.abspath, paths):
        commands = ((*TORCHRUN, "--nproc-per-node", nproc, path), (*VERIFY, nproc, path))
        rounds = [[measured(*each)[0] for each in commands] for _ in range(ROUNDS)]
        plain, verified = map(statistics.median, zip(*rounds, strict=True))
        print(f"{plain:5.1f} s {verified:5.1f} s {verified / plain:5.2f}  {Path(path).stem}")


def growth(*sizes):
    for size in sizes or (25, 50, 100):
        layers = max(round(float(size) / MILLIONS_PER_LAYER), 1)
        command = (*VERIFY, 2, os.path.abspath(__file__), "train", layers)
        seconds, peak = measured(*command, watches_memory=True)
        print(
            f"{layers * MILLIONS_PER_LAYER:4.0f} M parameters {seconds:6.1f} s {peak / 1e9:5.1f} GB"
        )


def train(layers):
    import torch

    torch.distributed.init_process_group("gloo")
    layer = torch.nn.TransformerEncoderLayer
    blocks = [layer(WIDTH, 16, 4 * WIDTH, 0.0, "gelu", norm_first=True) for _ in range(int(layers))]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*blocks))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(5):
        model(torch.randn(32, 2, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    ways = {each.__name__: each for each in (scripts, growth, train)}
    if sys.argv[1:2] == [] or sys.argv[1] not in ways:
        sys.exit(__doc__)
    ways[sys.argv[1]](*sys.argv[2:])
