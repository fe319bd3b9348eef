"""Comparing a parallel step with its one-process form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import TypeVarTuple, Unpack

from .._launch.pool import DEFAULT_TIMEOUT, run
from .assembly import Contradiction, RankValue, Untold, assemble, widen
from .capture import CaptureKey, CaptureKind, Record, record

# Well above what a different order of summation does, and well below a wrong scale.
_RTOL = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_MOST_LISTED = 8
# Modules may rightly differ inside, by padding say, so the other kinds only locate a difference.
_DECISIVE = (CaptureKind.RESULT, CaptureKind.GRADIENT)
_Args = TypeVarTuple("_Args")


def assert_matches_reference(
    step: Callable[[DeviceMesh, Unpack[_Args]], object],
    /,
    *args: Unpack[_Args],
    mesh: Mapping[str, int],
    reference: Callable[[DeviceMesh, Unpack[_Args]], object] | None = None,
    local: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    backend: str = "gloo",
    timeout: float | None = DEFAULT_TIMEOUT,
) -> None:
    """Assert that `step(device_mesh, *args)` computes on `mesh` what it does in one process.

    What it returns, and the gradients of the modules that it calls, are put together as their
    types say. `reference`, by default `step` itself, is given a mesh whose axes all have size 1.
    A result whose type does not say how the ranks combine is a failure.

    `local` checks in local mode, where module outputs that are V are not compared. Use it if each
    rank takes the mean over its own batch, as under DDP and FSDP. `rtol` and `atol` are relative to
    each tensor's largest value, and their defaults follow the narrowest dtype seen.
    """
    __tracebackhide__ = True
    reference = step if reference is None else reference
    for name, function in (("step", step), ("reference", reference)):
        if not callable(function):
            raise TypeError(f"`{name}` must be callable, got {type(function).__name__}")
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
            raise ValueError(f"`{name}` must be a number that is not negative, got {bound!r}")
    ranks = run(record, step, args, bool(local), mesh=mesh, backend=backend, timeout=timeout)
    alone = dict.fromkeys(mesh, 1)
    (expected,) = run(record, reference, args, None, mesh=alone, backend=backend, timeout=timeout)
    if report := _compare(ranks, expected, mesh, rtol, atol):
        raise AssertionError(report)


@dataclass(frozen=True)
class _Tolerance:
    """Relative to a tensor's largest value, as rounding errors in a sum are."""

    rtol: float
    atol: float

    def allowed(self, expected: torch.Tensor) -> float:
        inexact = expected.is_floating_point() or expected.is_complex()
        return self.atol + self.rtol * _largest(expected) if inexact else 0

    def agree(self, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        if actual.shape != expected.shape:
            return False
        a, b = widen(actual), widen(expected)
        return bool(((a == b) | ((a - b).abs() <= self.allowed(expected))).all())


def _largest(value: torch.Tensor) -> float:
    sizes = widen(value).abs().nan_to_num(0, 0, 0)
    return float(sizes.max()) if sizes.numel() else 0.0


def _compare(
    ranks: Sequence[Record],
    expected: Record,
    mesh: Mapping[str, int],
    rtol: float | None,
    atol: float | None,
) -> str | None:
    keys = dict.fromkeys(itertools.chain(expected, *ranks))
    if not any(key.kind in _DECISIVE for key in keys):
        return "nothing was compared: the step returns no tensor, and no module has a gradient"
    if rtol is None:
        # Under autocast, a float32 gradient is only as good as the activations.
        dtypes = {piece.value.dtype for kept in (expected, *ranks) for piece in kept.values()}
        rtol = max((_RTOL[dtype] for dtype in dtypes & _RTOL.keys()), default=_RTOL[torch.float32])
    # A gradient that is zero on paper is all rounding error, on the scale of the other gradients.
    gradients = [
        _largest(p.value) for key, p in expected.items() if key.kind is CaptureKind.GRADIENT
    ]
    differences: dict[CaptureKey, str] = {}
    unverified: dict[CaptureKey, str] = {}
    last_agreed = None
    for key in keys:
        pieces = [kept.get(key) for kept in ranks]
        if key not in expected or not any(pieces):
            if key.kind in _DECISIVE:
                side = "the reference" if key in expected else "the parallel step"
                differences[key] = f"only {side} has it"
            continue
        scale = max(gradients) if key.kind is CaptureKind.GRADIENT else 1.0
        tolerance = _Tolerance(rtol, rtol * scale / 100 if atol is None else atol)
        try:
            difference = _difference(pieces, expected[key].value, mesh, tolerance)
        except Untold as reason:
            unverified[key] = str(reason)
            continue
        if difference:
            differences[key] = difference
        elif not differences and key.kind is not CaptureKind.PARAMETER:
            last_agreed = key
    return _report(differences, unverified, last_agreed)


def _difference(
    pieces: Sequence[RankValue | None],
    expected: torch.Tensor,
    mesh: Mapping[str, int],
    tolerance: _Tolerance,
) -> str | None:
    if any(piece and piece.value.isnan().any() for piece in pieces):
        return "it holds NaN" + (", as the reference does" if expected.isnan().any() else "")
    try:
        actual = assemble(pieces, mesh, tolerance.agree)
    except Contradiction as contradiction:
        return str(contradiction)
    if tolerance.agree(actual, expected):
        return None
    if actual.shape != expected.shape:
        # Equal parts were taken for copies, but may be shards.
        for axis in next(filter(None, pieces)).untold(mesh):
            if actual.numel() < expected.numel():
                raise Untold(axis)
        text = f"its shape is {list(actual.shape)}, and the reference's {list(expected.shape)}"
    elif factor := _axis_factor(actual, expected, mesh, tolerance):
        return factor
    else:
        gaps = (widen(actual) - widen(expected)).abs().nan_to_num(0, math.inf)
        index = tuple(int(i) for i in torch.unravel_index(gaps.argmax(), gaps.shape))
        text = (
            f"it is {actual[index].item():.6g}{f' at {list(index)}' if index else ''}, "
            f"and the reference {expected[index].item():.6g} "
            f"(allowed difference: {tolerance.allowed(expected):.2g})"
        )
    if not actual.is_complex() and not expected.is_complex():
        ordered = (widen(value).flatten().sort().values for value in (actual, expected))
        if tolerance.agree(*ordered):
            text += "; the same values are laid out differently, as by a gather on the wrong dim"
    return text


def _axis_factor(
    actual: torch.Tensor, expected: torch.Tensor, mesh: Mapping[str, int], tolerance: _Tolerance
) -> str | None:
    """Words a difference that is the size of an axis, or of several together, or its inverse."""
    axes = [axis for axis, size in mesh.items() if size > 1]
    spans: dict[int, list[str]] = {}
    for count in range(1, len(axes) + 1):
        for chosen in itertools.combinations(axes, count):
            size = math.prod(mesh[axis] for axis in chosen)
            spans.setdefault(size, []).append(" x ".join(f"`{axis}`" for axis in chosen))
    for size, names in spans.items():
        which = "the size of " + " and of ".join(names)
        if tolerance.agree(widen(actual) / size, widen(expected)):
            return (
                f"it is {size} times the reference, and {size} is {which}: "
                "look for a sum of equal copies, or a sum where a mean belongs"
            )
        if tolerance.agree(widen(actual) * size, widen(expected)):
            return (
                f"it is 1/{size} of the reference, and {size} is {which}: "
                "look for a mean where a sum belongs, or a division made twice"
            )
    return None


def _report(
    differences: Mapping[CaptureKey, str],
    unverified: Mapping[CaptureKey, str],
    last_agreed: CaptureKey | None,
) -> str | None:
    wrong = [key for key in differences if key.kind in _DECISIVE]
    unknown = [key for key in unverified if key.kind in _DECISIVE]
    if not wrong and not unknown:
        return None
    if not wrong:
        lines = ["the parallel step cannot be compared with the reference"]
        lines += _listing("not compared", unknown, unverified)
        lines.append("help: declare each with assert_type as R, I, P, S(dim) or a PartitionSpec")
        return "\n".join(lines)
    first = next(iter(differences))
    lines = [f"the parallel step first differs from the reference in {first}"]
    lines.append(f"  = {differences[first]}")
    if last_agreed:
        lines.append(f"  = the last to agree was {last_agreed}")
    lines += _listing("also different", (key for key in wrong if key != first), differences)
    return "\n".join(lines + _listing("not compared", unverified, unverified))


def _listing(title: str, keys: Iterable[CaptureKey], texts: Mapping[CaptureKey, str]) -> list[str]:
    rows = [f"  {key}: {texts[key]}" for key in keys]
    if len(rows) > _MOST_LISTED:
        rows[_MOST_LISTED:] = [f"  and {len(rows) - _MOST_LISTED} more"]
    return [f"{title}:", *rows] if rows else []
