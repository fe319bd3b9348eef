"""Run the scripts of clients/scripts under `verify` and `check`, and compare with what is wanted.

python clients/stacks.py ENVIRONMENT [WORD ...]      only the rows that contain every word
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# For each environment: the ranks, the script with its arguments, and what each fault must get.
STACKS = {
    "clients": [
        (2, "fsdp1", {"--fault": "SPMD611 clip"}),
        (2, "fsdp2", {"--fault": "SPMD611 fully_shard"}),
        (4, "dtensor_tp", {"--fault": "SPMD611 gain", "--fault partial": "SPMD601 share"}),
        (2, "pipeline_tied", {"--fault": "SPMD611 tied"}),
        (2, "zero_redundancy", {"--fault": "SPMD611 .module"}),
        (2, "triton_kernel", {"--fault": "SPMD611 no_sync"}),
        (4, "megatron_distributed", {"--fault": "SPMD611 linear_fc2"}),
        (2, "torchtitan_recipe", {"--fault": "SPMD611 _norm.weight"}),
    ],
    "frameworks": [
        (2, "hf_trainer", {"--fault": "SPMD611 temperature", "--fault tokens": "SPMD619 count"}),
        (2, "accelerate_peft", {"--fault": "SPMD611 lora_"}),
        (2, "lightning_ddp", {"--fault": "SPMD612 center"}),
    ],
    "deepspeed": [
        (2, f"deepspeed_zero --stage {stage}", {"--fault": "SPMD614 offset"}) for stage in (1, 2, 3)
    ],
}
SIZE_OPTIONS = {"verify": "--nproc", "check": "--world-size"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def rows(environment):
    for ranks, script, faults in STACKS[environment]:
        yield f"verify {script}", ranks, None
        yield f"check {script}", ranks, None
        for fault, wanted in faults.items():
            yield f"verify {script} {fault}", ranks, wanted


def run(row, ranks):
    command, name, *arguments = row.split()
    options = [SIZE_OPTIONS[command], str(ranks), "--steps=2", "--timeout=600", "--format=json"]
    script = Path(__file__).resolve().with_name("scripts") / f"{name}.py"
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(
            [sys.executable, "-m", "spmd_types", command, *options, script, *arguments],
            cwd=folder,
            env=os.environ | OFFLINE,
            capture_output=True,
            text=True,
        )


def judge(wanted, done):
    """Whether the result is the one wanted, and what it was."""
    if done.returncode not in (0, 1) or not done.stdout:
        return False, f"exit {done.returncode}"
    result = json.loads(done.stdout)
    found = [each for each in result["diagnostics"] if each["severity"] != "hint"]
    codes, counts = {each["code"] for each in found}, result["summary"]["parameters"]
    seen = " ".join([*sorted(codes), f"{counts['verified']} of {counts['trained']} verified"])
    if wanted is not None:
        code, word = wanted.split()
        texts = ([x["message"], *x["notes"], x["help"] or ""] for x in found if x["code"] == code)
        return any(word in " ".join(text) for text in texts), seen
    return not codes and counts["verified"] == counts["trained"] > 0, seen


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in STACKS:
        sys.exit(f"{__doc__}\nThe environments are {', '.join(STACKS)}.")
    failures = 0
    for row, ranks, wanted in rows(sys.argv[1]):
        if not all(word in row for word in sys.argv[2:]):
            continue
        start, done = time.monotonic(), run(row, ranks)
        is_right, seen = judge(wanted, done)
        seconds = time.monotonic() - start
        print(f"{'ok' if is_right else 'WRONG':6}{row}  -> {seen} ({seconds:.0f} s)", flush=True)
        if not is_right:
            failures += 1
            print(*done.stderr.splitlines()[-25:], done.stdout[:2500], sep="\n", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
