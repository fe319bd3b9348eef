"""Run unmodified torchtitan and Megatron under the checker, and compare with the results wanted.

python clients/run.py [WORD ...]      only the rows that contain every word
"""

import re
import subprocess
import sys
from pathlib import Path

PASSES, CAUGHT = 0, 1

TORCHTITAN = {
    PASSES: """
        --check global
        --check off
        --check local
        --no-sp --loss plain --remat none
        --cp 2
        --cp 2 --attn flex
        --dp-replicate 2
        --model qwen3
        --model qwen3_moe --ep 4
        --model deepseek_v3 --ep 2
        --model deepseek_v3 --ep 4 --cp 2 --attn flex
        --scope backward --loss plain --remat full
        --model deepseek_v3 --ep 2 --scope backward --loss plain
        --model deepseek_v3 --ep 2 --scope step
        --scope backward
        --scope step
        --scope step --loss plain
        --backend gloo
        --backend gloo --dp 1
        --backend gloo --dp 1 --check off
        --backend gloo --dp 1 --scope step
        --backend gloo --dp 1 --model deepseek_v3 --ep 2""",
    CAUGHT: """
        --fault norm-weight
        --fault skip-reduce
        --fault double-reduce --scope backward --loss plain""",
}
MEGATRON = {
    PASSES: """
        --check local
        --sp
        --check global
        --sp --check global
        --check off
        --scope backward
        --scope backward --sp --check global
        --scope step
        --scope step --sp
        --backend gloo --scope step --sp
        --backend gloo --check off --sp""",
    CAUGHT: """
        --fault no-dgrad-reduce
        --fault copy-backward --scope backward
        --fault aliased-grad --scope backward
        --fault no-grad-sync --sp --scope step""",
}
MEGATRON_GPT = {
    PASSES: """
        --check local
        --sp --check global --dp 2
        --sp --dp 2 --gated --rope --recompute --fused --microbatches 2 --optimizer distributed
        --sp --dp 2 --experts 4 --ep 2
        --sp --dp 2 --experts 4 --ep 4 --etp 1 --check global --optimizer megatron
        --backend gloo --sp --check off
        --backend gloo --sp
        --backend gloo --sp --check global
        --backend gloo --sp --experts 4 --ep 2 --etp 1 --dispatcher alltoall --check off
        --backend gloo --sp --experts 4 --ep 2 --etp 1 --dispatcher alltoall""",
    CAUGHT: """
        --sp --fault no-norm-sum
        --sp --fault no-norm-sum --optimizer megatron
        --sp --fault no-norm-sum --experts 4
        --sp --fault unmarked-norm
        --dp 2 --fault no-finalize --optimizer distributed""",
}


def rows():
    for driver, table, variants in (
        ("megatron", MEGATRON, ("", " --no-rules")),
        ("megatron_gpt", MEGATRON_GPT, ("",)),
        ("torchtitan", TORCHTITAN, ("",)),
    ):
        for variant in variants:
            for wanted, lines in table.items():
                for line in lines.strip().splitlines():
                    yield f"{driver} {line.strip()}{variant}", wanted


def model_of(row):
    """The row without what only changes the checking, which must not change the numbers."""
    return " ".join(re.sub(r"--(check|scope) \w+|--no-rules", "", row).split())


def main():
    failures, numbers = 0, {}
    for row, wanted in rows():
        if not all(word in row for word in sys.argv[1:]):
            continue
        driver, *arguments = row.split()
        script = Path(__file__).with_name(f"{driver}.py" if "_" in driver else f"{driver}_step.py")
        done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
        seen = re.search(r"(?:loss=\S+ grad_norm=\S+|SPMD\d+)", done.stdout + done.stderr)
        seen = seen[0] if seen else ""
        is_right = done.returncode == wanted
        if is_right and wanted == PASSES and "gloo" in row:  # On a fake group they mean nothing.
            is_right = numbers.setdefault(model_of(row), seen) == seen
        print(f"{'ok' if is_right else 'WRONG':6}{row}  -> {done.returncode} {seen}", flush=True)
        if not is_right:
            failures += 1
            print("\n".join(done.stderr.splitlines()[-25:]), flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
