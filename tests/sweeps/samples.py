"""What both sweeps share: PyTorch's OpInfo samples, and the checker's verdict on one."""

import argparse
import contextlib
import itertools
import random
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import spmd_types as spmd
from spmd_types.testing import fake_mesh

DTYPES = (torch.float64, torch.float32, torch.complex128, torch.int64)


class Sample:
    """The arguments of one call. Its tensors can be replaced by position."""

    def __init__(self, given):
        self._leaves, self._tree = tree_flatten(((given.input, *given.args), given.kwargs))
        self.tensors = [leaf.detach() for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.kwargs = given.kwargs
        self.summary = given.summary

    def arguments(self, tensors):
        tensors = iter(tensors)
        leaves = [next(tensors) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        return tree_unflatten(leaves, self._tree)

    def run(self, func, tensors, seed=0):
        """The tensors in the result, or None if PyTorch refuses the arguments."""
        args, kwargs = self.arguments([tensor.clone() for tensor in tensors])
        torch.default_generator.manual_seed(seed)
        try:
            return [tensor.to_dense() for tensor in tensors_in(func(*args, **kwargs))]
        except Exception:
            return None

    def repeatable_result(self, func):
        first, second = (self.run(func, self.tensors, seed) for seed in (0, 1))
        if first and any(t.numel() for t in first) and all(map(adds_up, first, second)):
            return first
        return None


class Verdict(NamedTuple):
    outcome: str
    """`accepted`, `refused` or `crashed`."""
    types: tuple = ()
    """For each result: R, V, P, S(dim), or None if the checker does not know."""
    reason: str = ""


def verdict(func, sample, tensors, types, *, local):
    tensors = [tensor.clone() for tensor in tensors]
    args, kwargs = sample.arguments(tensors)
    try:
        with spmd.typecheck(local=local):
            for tensor, typ in zip(tensors, types, strict=True):
                spmd.assert_type(tensor, {"tp": typ})
            return Verdict("accepted", tuple(map(type_of, tensors_in(func(*args, **kwargs)))))
    except spmd.SpmdTypeError as error:
        return Verdict("refused", reason=error.diagnostic.message)
    except Exception as error:
        return Verdict("crashed", reason=repr(error))


def type_of(tensor):
    for dim, entry in enumerate(spmd.get_partition_spec(tensor) or ()):
        if entry is not None:
            return spmd.S(dim)
    return spmd.maybe_get_axis_local_type(tensor, "tp")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def adds_up(whole, *parts):
    if any(part.shape != whole.shape for part in parts):
        return False
    if whole.dtype is torch.bool and len(parts) > 1:
        return False
    wide = torch.complex128 if whole.is_complex() else torch.float64
    total = sum(part.to(wide) for part in parts)
    rtol = atol = 1e-7 if whole.dtype in (torch.float64, torch.complex128) else 1e-3
    if whole.dtype in (torch.float16, torch.bfloat16, torch.complex32) and whole.numel():
        # Rounding is not held against a cast, and it is in proportion to the parts.
        atol = 0.02 * max(part.to(wide).abs().nan_to_num().max().item() for part in parts)
    return torch.allclose(total, whole.to(wide), rtol=rtol, atol=atol, equal_nan=True)


def operations(names=()):
    """The entries of the database, less those that return uninitialised memory."""
    known = {op.full_name: op for op in op_db if "empty" not in op.name}
    return [known[name] for name in names] if names else list(known.values())


def samples_of(op, limit):
    """Up to `limit` samples, spread over those that the database has."""
    dtype = next((dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")), None)
    if dtype is None:
        return []
    torch.manual_seed(0)
    found = map(
        Sample, itertools.islice(op.sample_inputs("cpu", dtype, set_seed=False), 20 * limit)
    )
    usable = [s for s in found if s.tensors and all(t.layout is torch.strided for t in s.tensors)]
    return usable if len(usable) <= limit else random.Random(0).sample(usable, limit)


def other_spellings(op, sample):
    """The op's methods, operators, aliases and in-place forms that take this sample too."""
    forms = [op.method_variant, op.operator_variant, op.inplace_variant]
    forms += [alias.op for alias in op.aliases]
    forms.append(getattr(torch.ops.aten, op.aten_name or op.name, None))
    expected = sample.run(op, sample.tensors)
    for form in filter(None, forms):
        found = sample.run(form, sample.tensors)
        if found and len(found) == len(expected) and all(map(adds_up, expected, found)):
            yield form


class Tally(Counter):
    """Counts for one op, and a line about each case that went badly."""

    def __init__(self):
        super().__init__()
        self.lines = {"wrong": [], "crashed": [], "refused": []}

    def note(self, kind, op, sample, types, detail):
        self[kind] += 1
        self.lines[kind].append(f"{op.full_name} {types}: {detail}\n    {sample.summary()[:300]}")


@contextlib.contextmanager
def two_ranks():
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), fake_mesh(tp=2):
        warnings.simplefilter("ignore")
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # The samples are tiny.
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def command(description, sweep, summarise, samples):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("ops", nargs="*", help="names in the OpInfo database; by default, all")
    parser.add_argument("--samples", type=int, default=samples, help="the most for one op")
    parser.add_argument("-v", "--verbose", action="store_true", help="show what is refused")
    options = parser.parse_args()
    tallies = {}
    with two_ranks():
        for op in operations(options.ops):
            tally = tallies[op.full_name] = sweep(op, options.samples)
            for kind in ("wrong", "crashed", "refused")[: 2 + options.verbose]:
                for line in tally.lines[kind][:1]:
                    print(f"{kind} ({tally[kind]}): {line}", flush=True)
    print(summarise(tallies))
    raise SystemExit(any(tally["wrong"] or tally["crashed"] for tally in tallies.values()))
