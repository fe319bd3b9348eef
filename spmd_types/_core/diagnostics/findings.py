"""What one checked run found, and what it could not check."""

from __future__ import annotations

import dataclasses
import enum
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from .diagnostic import Diagnostic
from .locations import Location, Site
from .verdict import ParameterVerdict, Verdict, graver, told_apart

_MOST_MERGED_MESSAGES = 8
_MOST_STEPS_NAMED = 6


class UnverifiedKind(enum.Enum):
    """The reasons that some code must tell from the others."""

    OTHER = enum.auto()
    PLACEHOLDER = enum.auto()
    """A made-up value stood for that of a tensor with no data."""
    STAND_IN = enum.auto()
    """A command did less than the real job would."""
    GRAPH = enum.auto()
    """Training went on in a CUDA graph that could not be followed."""


@dataclass(frozen=True)
class Unverified:
    """A place where types could not be followed."""

    reason: str
    location: Location | None
    count: int

    # Not a field, so that it stays out of equality, `repr`, `asdict` and JSON.
    kind = UnverifiedKind.OTHER

    def _of_kind(self, kind: UnverifiedKind) -> Unverified:
        if kind is not self.kind:
            object.__setattr__(self, "kind", kind)
        return self

    def __str__(self) -> str:
        times = f" ({self.count} times)" if self.count > 1 else ""
        return f"{self.location or 'unknown location'}: {self.reason}{times}"


@dataclass(frozen=True)
class Summary:
    """How much of a run was checked."""

    ops_checked: int
    """Operations whose result has a known type."""
    ops_unverified: int
    """Operations on values whose type is unknown or undeclared."""
    unverified: tuple[Unverified, ...]
    parameters: Verdict = dataclasses.field(
        default=Verdict(), kw_only=True, compare=False, repr=False
    )
    """How many parameters were `trained`, and of those `verified`, `wrong` and `unknown`."""
    checked_steps: tuple[int, ...] | None = dataclasses.field(
        default=None, kw_only=True, compare=False, repr=False
    )
    """Under `steps=` or `every=`, the numbers of those that were checked, from 1."""

    def __str__(self) -> str:
        head = op_counts(self.ops_checked, self.ops_unverified)
        if self.checked_steps:
            head += f", in {_named_steps(self.checked_steps)}"
        return "\n".join([head, *(f"  {region}" for region in self.unverified)])


def _named_steps(steps: Sequence[int]) -> str:
    """Such as "steps 1 to 3, 1000 and 2000"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(steps), lambda x: x[1] - x[0])]
    parts = [x for run in runs for x in ([f"{run[0]} to {run[-1]}"] if run[2:] else map(str, run))]
    if len(parts) > _MOST_STEPS_NAMED:
        parts[_MOST_STEPS_NAMED - 2 : -1] = ["..."]
    named = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    return f"step{'s' * (len(steps) > 1)} {named}"


def op_counts(checked: int, unverified: int) -> str:
    return f"{checked} op{'s' * (checked != 1)} checked, {unverified} unverified"


class Findings:
    """The diagnostics and the summary of a `typecheck` block. It fills as the block runs."""

    def __init__(self) -> None:
        self._ops_checked = 0
        self._ops_unverified = 0
        self._diagnostics: dict[object, Diagnostic] = {}
        self._unverified: dict[
            tuple[str, object, int], tuple[Site | None, int, UnverifiedKind]
        ] = {}
        self._unverified_ops: Counter[Location | None] = Counter()
        """By line. They are counted so only for an observer of every op."""
        self._updated: dict[int, ParameterVerdict] = {}
        self._idle: dict[int, ParameterVerdict] = {}
        """What holds of a parameter unless it is updated after all."""
        self._stage = 0
        self._handed_on: ParameterVerdict | None = None
        self._is_one_rank_of_many = False
        self._checked_steps: dict[int, None] | None = None
        self._lock = threading.Lock()

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Errors and warnings, in the order found. Repeats from one line are merged."""
        return list(self._diagnostics.values())

    @property
    def errors(self) -> list[Diagnostic]:
        return [found for found in self.diagnostics if found.severity == "error"]

    @property
    def summary(self) -> Summary:
        counts: dict[tuple[str, Location | None], int] = {}
        kinds: dict[str, UnverifiedKind] = {}
        for (reason, _, _), (site, count, kind) in list(self._unverified.items()):
            where = site.location() if site else None
            key = (reason, Location(where.file, where.line) if where else None)
            counts[key] = counts.get(key, 0) + count
            kinds[reason] = kind
        regions = tuple(Unverified(*key, n)._of_kind(kinds[key[0]]) for key, n in counts.items())
        verdict = Verdict(
            tuple(self._parameters().values()), stage=self._stage, handed_on=self._handed_on
        )
        # A command has yet to hear from the other ranks.
        verdict = verdict if self._is_one_rank_of_many else verdict.despite(self.diagnostics)
        steps = None if self._checked_steps is None else tuple(self._checked_steps)
        ops = self._ops_checked, self._ops_unverified
        return Summary(*ops, regions, parameters=verdict, checked_steps=steps)

    def __str__(self) -> str:
        summary = self.summary
        verdict = f"\n{summary.parameters}" if summary.parameters.trained else ""
        return "\n\n".join([*map(str, self.diagnostics), f"{summary}{verdict}"])

    def _parameters(self) -> dict[int, ParameterVerdict]:
        idle = {key: each for key, each in self._idle.items() if key not in self._updated}
        known = self._updated | idle
        return dict(zip(known, told_apart(known.values()), strict=True))

    def _add_checked_step(self, step: int) -> None:
        if self._checked_steps is not None:
            self._checked_steps[step] = None

    def _add_update(self, key: int, verdict: ParameterVerdict) -> None:
        self._updated[key] = graver(self._updated.get(key), verdict)

    def _add(self, found: Diagnostic) -> bool:
        """Record a finding, and return whether it is the first of its kind from its line."""
        key = (
            found.code,
            found.axis,
            found.location and (found.location.file, found.location.line),
        )
        with self._lock:
            first = self._diagnostics.get(key)
            if first is not None:
                also = f"also: {found.message}"
                is_new = found.message != first.message and also not in first.notes
                extra = (also,) if is_new and first.count < _MOST_MERGED_MESSAGES else ()
                found = dataclasses.replace(first, count=first.count + 1, notes=first.notes + extra)
            self._diagnostics[key] = found
        return first is None

    def _add_unverified(
        self,
        reason: str,
        site: Site | None,
        count: int = 1,
        kind: UnverifiedKind = UnverifiedKind.OTHER,
    ) -> None:
        key = (reason, site and site.code, site.offset if site else 0)
        self._unverified[key] = (site, self._unverified.get(key, (site, 0))[1] + count, kind)

    def _add_missing_targets(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self._unverified[reason, None, 0] = (None, 1, UnverifiedKind.OTHER)

    def _add_summary_of(self, nested: Findings) -> None:
        self._ops_checked += nested._ops_checked
        self._ops_unverified += nested._ops_unverified
        self._unverified_ops += nested._unverified_ops
        self._idle, self._stage = nested._idle | self._idle, nested._stage or self._stage
        self._handed_on = self._handed_on or nested._handed_on
        for key, verdict in nested._updated.items():
            self._add_update(key, verdict)
        for (reason, _, _), (site, count, kind) in list(nested._unverified.items()):
            self._add_unverified(reason, site, count, kind)
