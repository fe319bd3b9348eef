"""Compare the global rules with arithmetic, over PyTorch's OpInfo database.

Each input is cut in two along each dim, alone and with other inputs, evenly or not. A case is
valid if the results for the pieces are pieces, or summands, of the result for the whole. It is
accepted if the checker accepts both ranks, and wrong if the types do not describe the numbers.
"""

import itertools
import random
from collections import Counter

import torch

from spmd_types import P, R, S, V
from tests.sweeps.samples import (
    Tally,
    adds_up,
    command,
    other_spellings,
    samples_of,
    verdict,
)

MOST_PLACEMENTS = 24
# Their entries seed the generator, so they look repeatable. A piece does not get the same draws.
RANDOM = ("dropout", "rrelu", "rand", "normal", "bernoulli", "multinomial", "uniform", "cauchy")
RANDOM += ("exponential", "geometric", "fractional_max_pool", "lowrank")
# They are given the shape of the local result, so the whole result has the shape of all pieces.
RESHAPES = {"view", "view_copy", "reshape", "view_as", "reshape_as", "unflatten"}
# Their second tensor gives a local size and no values, so there is no whole to compare with.
SIZED_BY_OTHER = {"expand_as", "resize_as_"}
# They divide by a count that they take from the local shape. Types do not see Python numbers.
COUNT_IN_PYTHON = {"masked.mean"}
# Their CPU kernels trust their arguments, and corrupt memory when given pieces that do not fit.
UNGUARDED = {"lu_unpack", "linalg.ldl_solve", "_segment_reduce", "native_batch_norm"}
UNGUARDED |= {"_native_batch_norm_legit", "_batch_norm_with_update"}


def placements(op, sample):
    """For each tensor, the dim that is cut or None. Dims cut together have the same length."""
    found = []
    for length in sorted({size for t in sample.tensors for size in t.shape if size > 1}):
        choices = [
            [None, *(dim for dim, size in enumerate(t.shape) if size == length)]
            for t in sample.tensors
        ]
        found += itertools.islice(itertools.product(*choices), 1, 500)
    if op.name in SIZED_BY_OTHER:
        found = [dims for dims in found if dims[0] is not None]
    if len(found) > MOST_PLACEMENTS:
        return random.Random(0).sample(found, MOST_PLACEMENTS)
    return found


def pieces(tensors, dims, rank):
    return [
        tensor if dim is None else tensor.tensor_split(2, dim)[rank].contiguous()
        for tensor, dim in zip(tensors, dims, strict=True)
    ]


def trials(op, sample):
    """The sample's values, and others, so that a case is not valid by luck."""
    generator = torch.Generator().manual_seed(0)

    def vary(tensor, scale):
        if not tensor.is_floating_point():
            return tensor
        return scale * torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator)

    candidates = [sample.tensors, *([vary(t, scale) for t in sample.tensors] for scale in (1, 5))]
    return [(tensors, whole) for tensors in candidates if (whole := sample.run(op, tensors))]


def true_types(op, whole, first, second):
    """Every type that describes how two ranks' results make up the whole one."""
    types = {P} if adds_up(whole, first, second) else set()
    if adds_up(whole, first) and adds_up(whole, second):
        types.add(R)
    for dim in range(first.ndim if first.ndim == second.ndim else 0):
        if all(first.shape[d] == second.shape[d] for d in range(first.ndim) if d != dim):
            joined = torch.cat([first, second], dim)
            if adds_up(
                whole, joined.view(whole.shape) if is_reshape(op, whole, joined) else joined
            ):
                types.add(S(dim))
    return types


def is_reshape(op, whole, joined):
    return op.name in RESHAPES and whole.numel() == joined.numel()


def truth(op, sample, dims, runs):
    """The true types of each result, or None if PyTorch cannot run the op on the pieces."""
    possible = None
    for tensors, whole in runs:
        first, second = (sample.run(op, pieces(tensors, dims, rank)) for rank in (0, 1))
        if first is None or second is None:
            break
        if not len(whole) == len(first) == len(second):
            return [set()]
        found = [true_types(op, *results) for results in zip(whole, first, second, strict=True)]
        possible = [a & b for a, b in zip(possible or found, found, strict=True)]
        if not any(possible):
            break
    return possible


def is_random(op, sample):
    return (
        op.name != "nn.functional.normalize" and any(word in op.name for word in RANDOM)
    ) or sample.kwargs.get("dropout_p")


def sweep(op, limit):
    tally = Tally()
    left_out = op.name in COUNT_IN_PYTHON | UNGUARDED
    for number, sample in enumerate([] if left_out else samples_of(op, limit)):
        if is_random(op, sample) or sample.repeatable_result(op) is None:
            continue
        runs = trials(op, sample)
        # Zeros and NaNs are pieces and summands of themselves, whatever the op does.
        telling = any(t.to(torch.complex128).nan_to_num().any() for _, whole in runs for t in whole)
        spellings = [op, *(other_spellings(op, sample) if number < 2 else ())]
        for dims in placements(op, sample):
            possible = truth(op, sample, dims, runs)
            if possible is not None:
                tally["samples"] += 1
                valid = telling and all(types - {R} for types in possible)
                for func in spellings:
                    judge(tally, op, func, sample, dims, possible, valid and func is op)
    return tally


def judge(tally, op, func, sample, dims, possible, valid):
    types = [R if dim is None else S(dim) for dim in dims]
    ranks = [pieces(sample.tensors, dims, rank) for rank in (0, 1)]
    if func is not op and any(sample.run(func, tensors) is None for tensors in ranks):
        return
    tally["valid"] += valid
    even = all(a.shape == b.shape for a, b in zip(*ranks, strict=True))
    tally["uneven"] += func is op and not even
    verdicts = [verdict(func, sample, tensors, types, local=False) for tensors in ranks]
    for found in verdicts:
        if found.outcome == "crashed" or (found.outcome == "refused" and valid):
            tally.note(found.outcome, op, sample, types, found.reason)
        if found.outcome != "accepted":
            return
    for found in verdicts:
        # A V with no dim claims nothing: the next op refuses it.
        claims = itertools.zip_longest(found.types, possible, fillvalue=set())
        if any(claim not in (V, None) and claim not in true for claim, true in claims if claim):
            tally.note("wrong", op, sample, types, f"{found.types}, not {possible}; {func}"[:150])
            return
    if valid and any(V in found.types for found in verdicts):
        tally.note("refused", op, sample, types, "a result is V, with no dim")


def summarise(tallies):
    total = sum(map(Counter, tallies.values()), Counter())
    refused = [f"{name} {t['refused']}/{t['valid']}" for name, t in tallies.items() if t["refused"]]
    accepted = total["valid"] - total["refused"]
    return (
        f"valid cases refused: {', '.join(refused) or 'none'}\n"
        f"{total['samples']} cases ({total['uneven']} uneven) of "
        f"{sum(bool(tally['samples']) for tally in tallies.values())} ops: "
        f"accepted {accepted}/{total['valid']} valid ones "
        f"({accepted / max(total['valid'], 1):.1%}); "
        f"{total['wrong']} wrong; {total['crashed']} crashed"
    )


if __name__ == "__main__":
    command(__doc__, sweep, summarise, samples=12)
