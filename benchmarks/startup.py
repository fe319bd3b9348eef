"""`check` on examples/llama_405b.py, whole, against `python -c "import torch"`.

Then comes the same script with checking paused, which leaves the cost of the replays themselves,
and with its annotations stripped, so that its types are inferred.

    python benchmarks/startup.py [ROUNDS]

The commands take turns. Ranks overlap, so wall time depends on how many cores are idle.
"""

import compileall
import os
import resource
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama_405b.py"
PLAIN = Path(__file__).parents[1] / "tests" / "infer" / "plain.py"
CHECK = ["-m", "spmd_types", "check", "--world-size", "16384"]
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "and Dynamo, as any optimizer does": ["-c", "import torch._dynamo"],
    "check, rank 0": [*CHECK, "--ranks", "0", EXAMPLE],
    "check": [*CHECK, EXAMPLE],
}


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(name, arguments):
    wall, cpu = time.perf_counter(), cpu_of_children()
    ran = subprocess.run([sys.executable, *arguments], check=False, capture_output=True)
    # A paused run ends with the error that nothing was checked.
    assert ran.returncode == ("paused" in name), ran.stdout + ran.stderr
    return time.perf_counter() - wall, cpu_of_children() - cpu


def main(rounds=3):
    # As pip leaves it, and torch, even where Python is told to write no bytecode.
    compileall.compile_dir(EXAMPLE.parents[1] / "spmd_types", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(PLAIN, folder)
        script = Path(folder, "train.py")
        script.write_text(runpy.run_path(str(PLAIN))["stripped"](EXAMPLE.read_text()))
        paused = Path(folder, "paused.py")
        paused.write_text(EXAMPLE.read_text().replace("def main", "@spmd.no_typecheck\ndef main"))
        commands = {
            **COMMANDS,
            "check, paused": [*CHECK, "--no-infer", paused],
            "check, stripped": [*CHECK, script],
        }
        runs = [[timed(*each) for each in commands.items()] for _ in range(rounds)]
    medians = [
        [statistics.median(kind) for kind in zip(*each, strict=True)]
        for each in zip(*runs, strict=True)
    ]
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for name, (wall, cpu) in zip(commands, medians, strict=True):
        base_wall, base_cpu = medians[0]
        print(f"{name}: wall {wall:.1f} s, {wall / base_wall:.1f}x", end="; ")
        print(f"CPU {cpu:.1f} s, {cpu / base_cpu:.1f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
