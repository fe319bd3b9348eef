"""The generated programs as a second judge of `verify`: `python -m tests.fuzz.verified`.

Each is written to its end, mistakes and all, and runs on real ranks. Odd seeds declare no types.
"""

import argparse
import collections
import gc
import random
import sys
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from spmd_types import I, R, set_current_mesh
from spmd_types._verify import examination
from spmd_types._verify.function import taped_step
from spmd_types._verify.recording.observer import Taping
from spmd_types.testing import run
from tests.fuzz import vocabulary
from tests.fuzz.checked import CheckedRun, fake_cluster
from tests.fuzz.program import AXES, Program, groups_of, ranks_along
from tests.fuzz.simulation import World
from tests.fuzz.training import TrainingWriter, draw_header
from tests.fuzz.truth import truth_of
from tests.infer.inferring import named

DISAGREEMENTS = ("false alarm", "missed")
_MISTAKE_RATES = (0, 0.1, 0.2, 0.3, 0.4)
_BATCH = 25


class Case(NamedTuple):
    seed: int
    program: Program
    is_right: bool
    is_well_typed: bool = True


def case_for(seed):
    """None if PyTorch itself objects to the program, or if it proves nothing."""
    rng = random.Random(seed)
    written = CheckedRun(draw_header(rng)._replace(strict=False))

    def write(run):
        writer = TrainingWriter(run, rng)
        writer.mistake_rate = rng.choice(_MISTAKE_RATES)
        writer.write_program()

    try:
        if written.drive(write, on_error="collect").error is not None:
            return None
        is_right = truth_of(written.program, written.claims)
    except (RuntimeError, KeyError, IndexError, TypeError, ValueError, AttributeError):
        return None  # After a mistake, the writer may lack a type that it needs.
    is_well_typed = not any(each.severity == "error" for each in written.findings.diagnostics)
    return None if is_right is None else Case(seed, written.program, is_right, is_well_typed)


def execute(mesh, case, groups, declares):
    world, rank = World(case.program.mesh), dist.get_rank()

    def drawn(shape, *kinds):
        values = world.data(shape, *("R" if kind in (R, I) else "V" for kind in kinds))
        # As from a file, so that nothing but its values says what it is.
        return torch.tensor(values[rank].tolist(), dtype=torch.float64)

    declare = vocabulary.declare if declares else lambda tensor, kinds: tensor
    names = {**vocabulary.NAMES, **groups}
    names["data"] = lambda shape, *kinds: declare(drawn(shape, *kinds), kinds)
    names["param"] = lambda shape, *kinds: declare(torch.nn.Parameter(drawn(shape, *kinds)), kinds)
    with set_current_mesh(mesh):
        exec(compile("\n".join(case.program.lines), "<program>", "exec"), names)


def _tape_all(mesh, cases, folder):
    warnings.simplefilter("ignore")
    sizes = tuple(mesh.shape)
    groups = {
        name: dist.new_subgroups_by_enumeration(list(map(list, ranks_along(sizes, axes))))[0]
        for name, axes in groups_of(sizes).items()
    }
    failures = {}
    gc.freeze()  # The heap is searched for each parameter's name.
    for case in cases:
        try:
            taped_step(
                mesh,
                execute,
                (case, groups, not case.seed % 2),
                Taping(folder / str(case.seed), 1 << 30, None),
            )
        except Exception as error:
            failures[case.seed] = "".join(traceback.format_exception(error, limit=-8))
    gc.unfreeze()
    for group in groups.values():  # Each has threads of its own.
        dist.destroy_process_group(group)
    return failures


def judge(cases):
    """For each case: how `verify` compares with the truth, what it said, and the wrong names."""
    by_mesh = collections.defaultdict(list)
    for case in cases:
        by_mesh[case.program.mesh].append(case)
    for sizes, own in by_mesh.items():
        mesh = dict(zip(AXES.lower(), sizes, strict=False))
        for start in range(0, len(own), _BATCH):
            yield from _judge_batch(own[start : start + _BATCH], mesh)


def _judge_batch(cases, mesh):
    with examination.tape_folder() as name:
        folder = Path(name)
        for case in cases:
            (folder / str(case.seed)).mkdir()
        failures = run(_tape_all, cases, folder, mesh=mesh, timeout=300)
        for case in cases:
            if case.seed in failures[0]:
                yield case, "invalid", failures[0][case.seed], set()
                continue
            found = examination.examine(folder / str(case.seed), len(failures)).conclusion
            said = "\n".join(map(str, [*found.diagnostics, found.verdict.warning(), found.verdict]))
            yield case, _outcome(case, found), said, named(found.verdict, "WRONG")


def _outcome(case, found):
    counts = found.verdict.counts()
    if examination.has_errors(found):
        return "false alarm" if case.is_right else "found wrong"
    if case.is_right:
        return "found right" if counts["verified"] else "right, and unknown"
    if any(each.code == "SPMD618" for each in found.diagnostics):
        return "wrong, and warned of equal shards"
    return "wrong, and unknown" if counts["unknown"] or not counts["trained"] else "missed"


def cases_for(seeds):
    with fake_cluster():
        return list(filter(None, map(case_for, seeds)))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.verified")
    parser.add_argument("--programs", type=int, default=500, help="how many seeds to try")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="just these")
    options = parser.parse_args()
    counts = collections.Counter()
    seeds = options.seeds or range(options.start, options.start + options.programs)
    for case, outcome, said, _ in judge(cases_for(seeds)):
        counts[outcome] += 1
        if not outcome.startswith("found"):
            print(f"seed {case.seed}: {outcome}\n{case.program}\n{said}\n", flush=True)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    return int(any(counts[each] for each in DISAGREEMENTS))


if __name__ == "__main__":
    sys.exit(main())
