"""Comparing fingerprints among the ranks of one axis, a batch of them at a time.

Each rank leaves its batch in the store and goes on. The last to do so compares them all.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._compare.fingerprints import Fingerprint, Reading, distance, read
from .._core.diagnostics.codes import Code
from .._core.diagnostics.diagnostic import Diagnostic
from .._core.diagnostics.locations import Location
from .._launch.failures import format_ranks
from .._runtime.naming import name_of
from .settings import Audit
from .store import AuditStore, decode, encode

MOST_IN_A_BATCH = 100_000
_MOST_GROUPS_SHOWN = 6
_MOST_OTHERS_SHOWN = 3


@dataclass(eq=False)
class TensorSample:
    """A tensor at one moment."""

    order: int
    key: str
    """The nth sample with this key on one rank is the nth on another, if they have as many."""
    subject: str
    moment: str
    location: Location | None
    advice: str
    notes: tuple[str, ...] = ()
    unnamed: torch.Tensor | None = None
    """A parameter whose name is worth searching for, should it differ."""
    is_evidence: bool = False
    """Whether it matters only as a source. Masks and indices are often rightly made by rank."""
    sources: Sequence[weakref.ref[TensorSample]] = ()
    fingerprint: Fingerprint | None = None
    is_withdrawn: bool = False
    reading: Reading | None = None


class AxisComparison:
    def __init__(
        self, audit_store: AuditStore, ranks: Sequence[int], axis: str, key: str, settings: Audit
    ) -> None:
        """`axis` is for messages, and `key` for the `axis` of a finding."""
        self.ranks, self.axis, self._key = ranks, axis, key
        self.batch: list[tuple[TensorSample, str]] = []
        """Each sample, with the type that says that it is equal."""
        self.is_closed = False
        self.values_submitted = 0
        self._audit_store, self._settings = audit_store, settings
        self._name = f"values/{format_ranks(ranks)}"
        self._batches_submitted = 0

    def submit(self, title: str) -> None:
        """Submit the batch. `title` names the point of the job at which it ends."""
        batch, self.batch = sorted(self.batch, key=lambda entry: entry[0].order), []
        if not batch:
            return
        unread = [sample for sample, _ in batch if sample.fingerprint is not None]
        readings = read([sample.fingerprint for sample in unread if sample.fingerprint])
        for sample, reading in zip(unread, readings, strict=True):
            sample.fingerprint, sample.reading = None, reading
        columns: dict[str, list[Reading | None]] = {}
        for sample, _ in batch:
            columns.setdefault(sample.key, []).append(
                None if sample.is_withdrawn else sample.reading
            )
        store, prefix = self._audit_store.store, f"{self._name}/{title}"
        store.set(f"{prefix}/{self._audit_store.rank}", json.dumps(columns))
        self._batches_submitted += 1
        self.values_submitted += sum(
            item is not None for column in columns.values() for item in column
        )
        if store.add(f"{prefix}/count", 1) == len(self.ranks):
            keys = [f"{prefix}/{rank}" for rank in self.ranks]
            batches = [bytes(data) for data in store.multi_get(keys)]
            if len(set(batches)) > 1:
                self._judge(batch, batches)
            store.add(f"{self._name}/judged", 1)
            self._audit_store.delete(f"{prefix}/count", *keys)

    def verdict(self) -> Diagnostic | None:
        """The first difference that any rank has found so far."""
        found = self._audit_store.look(f"{self._name}/verdict")
        return decode(found) if found else None

    def is_judged(self) -> bool:
        """Whether every batch that this rank submitted has been compared."""
        return self._audit_store.count(f"{self._name}/judged") >= self._batches_submitted

    def has_gaps(self) -> bool:
        return self._audit_store.store.check([f"{self._name}/gaps"])

    def close(self) -> None:
        self._audit_store.release(
            self._name, len(self.ranks), f"{self._name}/judged", f"{self._name}/gaps"
        )

    def _judge(self, batch: list[tuple[TensorSample, str]], texts: list[bytes]) -> None:
        parsed = {text: json.loads(text) for text in set(texts)}
        batches = [parsed[text] for text in texts]
        counts = [{key: len(column) for key, column in each.items()} for each in parsed.values()]
        shared = {
            key for key, count in counts[0].items() if all(c.get(key) == count for c in counts)
        }
        if any(len(each) != len(shared) for each in counts):
            self._audit_store.store.set(f"{self._name}/gaps", "true")
        seen: dict[str, int] = {}
        differing: dict[Any, tuple[str, list[tuple[Reading, list[int]]]]] = {}
        for sample, typ in batch:
            index = seen[sample.key] = seen.get(sample.key, -1) + 1
            found: list[Any] = (
                [each[sample.key][index] for each in batches] if sample.key in shared else [None]
            )
            if None not in found and len(groups := self._group([Reading(*f) for f in found])) > 1:
                differing[sample] = typ, groups
        faults = [sample for sample in differing if not sample.is_evidence]
        if not faults:
            return
        first = faults[0]
        while earlier := [each for source in first.sources if (each := source()) in differing]:
            first = earlier[0]
        others = list(dict.fromkeys(s.subject for s in faults if s.subject != first.subject))
        verdict = self._word(first, *differing[first], others)
        self._audit_store.first(f"{self._name}/verdict", encode(verdict))

    def _group(self, readings: list[Reading]) -> list[tuple[Reading, list[int]]]:
        groups: list[tuple[Reading, list[int]]] = []
        for rank, reading in zip(self.ranks, readings, strict=True):
            for first, ranks in groups[:_MOST_GROUPS_SHOWN]:
                if distance(first, reading) <= self._settings.tolerance:
                    ranks.append(rank)
                    break
            else:
                groups.append((reading, [rank]))
        return groups

    def _word(
        self,
        sample: TensorSample,
        typ: str,
        groups: list[tuple[Reading, list[int]]],
        others: list[str],
    ) -> Diagnostic:
        name = name_of(sample.unnamed)
        subject = f"`{name}`" if name else sample.subject
        message = (
            f"{subject} is {typ} on `{self.axis}`, but differs between its ranks{sample.moment}"
        )
        groups.sort(key=lambda group: -len(group[1]))
        (first, majority), rest = groups[0], groups[1:]
        notes = [f"{format_ranks(majority)}: one value"]
        for reading, ranks in rest[: _MOST_GROUPS_SHOWN - 1]:
            notes.append(f"{format_ranks(ranks)}: another{_how_far(first, reading)}")
        if hidden := [rank for _, ranks in rest[_MOST_GROUPS_SHOWN - 1 :] for rank in ranks]:
            notes.append(f"{format_ranks(hidden)}: others still")
        notes += sample.notes
        if others:
            more = len(others) - _MOST_OTHERS_SHOWN
            shown = ", ".join(others[:_MOST_OTHERS_SHOWN]) + (f" and {more} more" * (more > 0))
            notes.append(f"these differ later: {shown}")
        code = Code.VALUES_DIFFER
        return Diagnostic(
            code.id, code.severity, message, sample.location, tuple(notes), sample.advice, self._key
        )


def _how_far(first: Reading, other: Reading) -> str:
    if first.layout != other.layout:
        return f", which is {other.layout} and not {first.layout}"
    gap = distance(first, other)
    return f", off by about {gap:.1g} of its norm" if gap < float("inf") else ""
