"""The long run: `python -m tests.fuzz --programs 100000`."""

import argparse
import collections
import sys
import time

from tests.fuzz.checked import fake_cluster
from tests.fuzz.verdicts import FAULTS, shrink, try_seed

_PROGRAMS_PER_REPORT = 1000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--programs", type=int, default=1000, help="how many to generate")
    parser.add_argument("--start", type=int, default=0, help="the first seed, to resume a run")
    parser.add_argument("--show", action="store_true", help="print every program and its verdict")
    options = parser.parse_args()
    if options.programs < 1 or options.start < 0:
        parser.error("--programs must be at least 1, and --start at least 0")

    counts, began = collections.Counter(), time.process_time()
    with fake_cluster():
        for done, seed in enumerate(range(options.start, options.start + options.programs), 1):
            try:
                verdict = try_seed(seed)
            except BaseException:
                print(f"stopped at seed {seed}; so far {dict(counts)}", flush=True)
                raise
            counts[verdict.outcome] += 1
            if verdict.outcome in FAULTS:
                print(f"seed {seed}: {shrink(verdict)}\n", flush=True)
            elif options.show:
                print(f"seed {seed}: {verdict}\n")
            if done % _PROGRAMS_PER_REPORT == 0 or done == options.programs:
                tally = ", ".join(f"{count} {name}" for name, count in counts.most_common())
                spent = time.process_time() - began
                print(f"seeds {options.start} to {seed}: {tally}; {spent:.0f} s of CPU", flush=True)
    return int(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
