"""The long run: `python -m tests.fuzz --programs 100000`."""

import argparse
import collections
import sys
import time

from tests.fuzz.checked import fake_cluster
from tests.fuzz.mutants import MUTANTS, expose
from tests.fuzz.verdicts import FAULTS, shrink, try_seed

_PROGRAMS_PER_REPORT = 1000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--programs", type=int, default=1000, help="how many to generate")
    parser.add_argument("--start", type=int, default=0, help="the first seed, to resume a run")
    parser.add_argument("--show", action="store_true", help="print every program and its verdict")
    parser.add_argument("--mutants", action="store_true", help="hunt for rules broken on purpose")
    options = parser.parse_args()
    if options.programs < 1 or options.start < 0:
        parser.error("--programs must be at least 1, and --start at least 0")
    seeds = range(options.start, options.start + options.programs)
    with fake_cluster():
        return hunt_mutants(seeds) if options.mutants else hunt_faults(seeds, options.show)


def hunt_mutants(seeds):
    survivors = 0
    for name in MUTANTS:
        seed = expose(name, seeds)
        survivors += seed is None
        print(f"{name}: {'NOT FOUND' if seed is None else f'found by seed {seed}'}", flush=True)
    return int(survivors > 0)


def hunt_faults(seeds, show):
    counts, began = collections.Counter(), time.process_time()
    for done, seed in enumerate(seeds, 1):
        try:
            verdict = try_seed(seed)
        except BaseException:
            print(f"stopped at seed {seed}; so far {dict(counts)}", flush=True)
            raise
        counts[verdict.outcome] += 1
        if verdict.outcome in FAULTS:
            print(f"seed {seed}: {shrink(verdict)}\n", flush=True)
        elif show:
            print(f"seed {seed}: {verdict}\n")
        if done % _PROGRAMS_PER_REPORT == 0 or done == len(seeds):
            tally = ", ".join(f"{count} {name}" for name, count in counts.most_common())
            spent = time.process_time() - began
            print(f"seeds {seeds[0]} to {seed}: {tally}; {spent:.0f} s of CPU", flush=True)
    return int(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
