"""What one rank's step of examples/llama_405b.py costs under `check`, and under FakeTensorMode.

    python benchmarks/abstract.py [--layers N]

Each case is a fresh process, in which the first step is timed with cold caches: building the
model, forward, backward, the gradients' all-reduce and AdamW. Imports and the mesh are not. Times
are CPU time. FakeTensorMode runs on the same fake group: with the checker (`fake`), and without
(`bare`).
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama_405b.py"
SEQUENCE, TP = 8192, 8


def timed_step(layers, world_size, tensors):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    import spmd_types as spmd

    # FakeTensorMode cannot make CUDA tensors on a build without CUDA.
    llama = {"__name__": "llama"}
    exec(compile(EXAMPLE.read_text().replace('"cuda"', '"cpu"'), str(EXAMPLE), "exec"), llama)
    mesh = init_device_mesh("cpu", (world_size // TP, TP), mesh_dim_names=("dp", "tp"))
    tp = mesh.get_group("tp")
    with spmd.set_current_mesh(mesh), tensors:
        start = time.process_time()
        model = llama["Llama"](layers, tp)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        llama["train_step"](model, optimizer, mesh, SEQUENCE)
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak >> (20 if sys.platform == "darwin" else 10)
    print(json.dumps([seconds, megabytes]), file=sys.stderr)


def run_case(kind, layers, world_size):
    if kind == "check":
        return timed_step(layers, world_size, contextlib.nullcontext())
    import torch._dynamo  # noqa: F401  As `check` does, before the clock starts.
    from torch._subclasses.fake_tensor import FakeTensorMode

    import spmd_types as spmd
    from spmd_types._runtime.mesh.fake import fake_process_group

    checking = spmd.typecheck("permissive") if kind == "fake" else contextlib.nullcontext()
    with fake_process_group(0, world_size), checking:
        return timed_step(layers, world_size, FakeTensorMode())


def measure(kind, layers, world_size):
    command = [__file__, "--case", kind, str(layers), str(world_size)]
    if kind == "check":
        options = ["--world-size", str(world_size), "--ranks", "0"]
        command = ["-m", "spmd_types", "check", *options, *command]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    seconds, megabytes = json.loads(done.stderr.splitlines()[-1])
    print(f"{kind:>6} {layers:6} {world_size:7} {seconds:8.2f} {megabytes:7}", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=126)
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        return run_case(args.case[0], *map(int, args.case[1:]))
    print("       layers   ranks  seconds  peak MB")
    fake, bare, full = (measure(kind, args.layers, 16384) for kind in ("fake", "bare", "check"))
    small = measure("check", args.layers, 16)
    half, double = (measure("check", n, 16384) for n in (args.layers // 2, args.layers * 2))
    print(f"{fake / full:.1f} times as fast as FakeTensorMode ({bare / full:.1f} if unchecked)")
    print(f"1024 times the ranks: {full / small:.2f} times the time")
    slopes = (full - half) / (args.layers - args.layers // 2), (double - full) / args.layers
    print("each further layer: {:.1f} ms, then {:.1f} ms".format(*(1000 * s for s in slopes)))


if __name__ == "__main__":
    main()
