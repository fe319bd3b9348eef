"""Compare the rules for P with arithmetic, over PyTorch's OpInfo database.

A form is an op with some of its tensors typed P, and the rest R. Those typed P are split into two
random summands, as two ranks would hold them. A form is linear if, on all of its samples, the
results for the summands add up to the result for the sums. An accepted sample is wrong if the
type of a result does not describe those numbers.
"""

import itertools
from collections import Counter, defaultdict

import torch

from spmd_types import P, R
from tests.sweeps.samples import (
    Tally,
    adds_up,
    command,
    other_spellings,
    samples_of,
    verdict,
)

SCALES = (0.3, 3.0, 30.0, 3000.0)
# It moves its input by one unit in the last place, which is less than the tolerance.
UNDECIDABLE = {"nextafter"}


def forms(sample):
    """Each tensor that can be a sum, each pair of them, and all of them."""
    inexact = [
        at
        for at, tensor in enumerate(sample.tensors)
        if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex())
    ]
    chosen = [*itertools.combinations(inexact[:5], 1), *itertools.combinations(inexact[:4], 2)]
    return dict.fromkeys([*chosen, tuple(inexact)] if inexact else [])


def summands(tensors, partial):
    generator = torch.Generator().manual_seed(0)

    def noise(scale):
        return [
            scale * torch.randn(t.shape, dtype=t.dtype, generator=generator) if at in partial else t
            for at, t in enumerate(tensors)
        ]

    for scale in SCALES:
        first = noise(scale)
        yield first, [t - first[at] if at in partial else t for at, t in enumerate(tensors)]
        yield first, noise(scale)
    first = noise(1.0)
    for at in partial:
        first[at].view(-1)[0] = torch.nan
    yield first, noise(1.0)


def behaviour(op, sample, partial, results):
    """For each result: whether it is additive, and whether it ignores the P tensors."""
    additive, constant = [True] * results, [True] * results
    for first, second in summands(sample.tensors, partial):
        total = [t + second[at] if at in partial else t for at, t in enumerate(first)]
        found = [sample.run(op, tensors) for tensors in (total, first, second)]
        if None in found:  # A summand is outside the op's domain.
            return [False] * results, [False] * results
        for at, (whole, *parts) in enumerate(zip(*found, strict=True)):
            additive[at] &= adds_up(whole, *parts)
            constant[at] &= all(adds_up(whole, part) for part in parts)
        if not any(additive + constant):
            break
    return additive, constant


def sweep(op, limit):
    tally, by_form = Tally(), defaultdict(list)
    for number, sample in enumerate([] if op.name in UNDECIDABLE else samples_of(op, limit)):
        whole = sample.repeatable_result(op)
        if whole is None:
            continue
        spellings = [op, *(other_spellings(op, sample) if number < 3 else ())]
        for partial in forms(sample):
            additive, constant = behaviour(op, sample, partial, len(whole))
            types = [P if at in partial else R for at in range(len(sample.tensors))]
            tally["samples"] += 1
            for func in spellings:
                found = verdict(func, sample, sample.tensors, types, local=True)
                facts = zip(found.types, additive, constant, strict=False)
                if found.outcome == "crashed":
                    tally.note("crashed", op, sample, types, found.reason)
                elif any((t is P and not adds) or (t is R and not same) for t, adds, same in facts):
                    tally.note("wrong", op, sample, types, f"{found.types} from {func}"[:100])
                if func is op:
                    by_form[tuple(types)].append((all(additive), all(constant), sample, found))
    for types, cases in by_form.items():
        # A form that only ever gives zeros is additive, but carries no P value through.
        if all(case[0] for case in cases) and not all(case[1] for case in cases):
            tally["linear"] += 1
            for *_, sample, found in cases:
                if found.outcome != "accepted":
                    tally.note("refused", op, sample, list(types), found.reason)
                    break
    return tally


def summarise(tallies):
    total = sum(map(Counter, tallies.values()), Counter())
    linear = [name for name, tally in tallies.items() if tally["linear"]]
    refused = [name for name in linear if tallies[name]["refused"]]
    return (
        f"refused in some linear form: {', '.join(refused) or 'none'}\n"
        f"{total['samples']} samples: accepted every linear form of "
        f"{len(linear) - len(refused)}/{len(linear)} ops "
        f"({total['linear'] - total['refused']}/{total['linear']} forms); "
        f"{total['wrong']} wrong; {total['crashed']} crashed"
    )


if __name__ == "__main__":
    command(__doc__, sweep, summarise, samples=20)
