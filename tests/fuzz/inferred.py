"""The generated programs, with no declarations, as a judge of inference.

python -m tests.fuzz.inferred
"""

import argparse
import collections
import sys
import warnings

import torch.distributed as dist

from tests.fuzz.program import AXES, groups_of, ranks_along
from tests.fuzz.verified import cases_for, execute, judge
from tests.infer.inferring import inferred, named, shown


def _step(mesh, case):
    sizes, rank = case.program.mesh, dist.get_rank()
    groups = {
        name: dist.new_group(next(list(each) for each in ranks_along(sizes, axes) if rank in each))
        for name, axes in groups_of(sizes).items()
    }
    execute(mesh, case, groups, declares=False)


def outcome_of(case, measured_wrong=frozenset()):
    """`measured_wrong` has the parameters that `verify` refuses."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = inferred(
            _step, case, mesh=dict(zip(AXES.lower(), case.program.mesh, strict=False))
        )
    if passed := named(result, "VERIFIED") & measured_wrong:
        return "missed", f"verified, but wrong by `verify`: {sorted(passed)}\n{shown(result)}"
    if named(result, "WRONG"):
        outcome = "false alarm" if case.is_right else "found wrong"
        if case.is_right and not case.is_well_typed:
            outcome = "right by chance, and refused as its types are"
    elif not case.is_right and any(each.code == "SPMD618" for each in result.diagnostics):
        outcome = "wrong, and warned of equal shards"
    elif named(result, "VERIFIED") and not named(result, "UNKNOWN"):
        outcome = "found right" if case.is_right else "missed"
    else:
        outcome = "right, and unknown" if case.is_right else "wrong, and unknown"
    return outcome, shown(result)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.inferred")
    parser.add_argument("--programs", type=int, default=500, help="how many seeds to try")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="just these")
    options = parser.parse_args()
    counts = collections.Counter()
    cases = cases_for(options.seeds or range(options.start, options.start + options.programs))
    wrong = {case.seed: names for case, _, _, names in judge([x for x in cases if not x.is_right])}
    print(f"`verify` finds {sum(map(len, wrong.values()))} parameters wrong")
    for case in cases:
        outcome, said = outcome_of(case, wrong.get(case.seed, frozenset()))
        counts[outcome] += 1
        if outcome in ("false alarm", "missed"):
            print(f"seed {case.seed}: {outcome}\n{case.program}\n{said}\n", flush=True)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    return int(bool(counts["false alarm"] or counts["missed"]))


if __name__ == "__main__":
    sys.exit(main())
