"""A Function's signature on each axis, from its values, its gradients and its collectives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from ..._core.distributed_calls import REPLICATING
from ..profile import (
    EACH_RESULT,
    EQUAL,
    IN_BACKWARD,
    IN_FORWARD,
    NO_COLLECTIVE,
    RESULT,
    Entry,
    shard,
)
from .shards import ShardEvidence
from .traces import Callee, Comparison, SampleKey, Seen, Trace, summed_key


def signatures(
    traces: Mapping[int, Trace], compared: Mapping[str, Comparison], tolerance: float
) -> Iterator[Entry]:
    """A Function is local on every axis that its entry does not mention."""
    callees = dict.fromkeys(each for trace in traces.values() for each in trace.calls if each.hash)
    for callee in callees if compared else ():
        path = ("functions", callee.name, callee.hash, callee.call)
        yield path, None
        axes = dict(compared)
        # One that is told its group has the same signature on whichever it is given.
        for argument, group in callee.groups:
            if parts := [
                name for name in compared if compared[name].axis <= group and name in axes
            ]:
                axes = {name: ranks for name, ranks in axes.items() if name not in parts}
                axes[f"({argument})"] = Comparison(traces, group, tolerance)
        for name, ranks in axes.items():
            for slot, words in _Signature(callee, ranks).slots():
                yield (*path, name, slot), words


def sums_equal_gradients(ranks: Comparison, callee: Callee | None = None) -> bool:
    """Whether a backward adds up what is the same on every rank, and so takes it for a share."""
    sums: dict[Callee, list[SampleKey]] = {}
    for key in ranks.keys:
        is_sum = key.section == "sums" and key.name == IN_BACKWARD and callee in (None, key.owner)
        if is_sum and ranks.is_crossed_by(key.instance.axis):
            sums.setdefault(key.owner, []).append(key)
    return any(ranks.seen(*keys) in (Seen.CONSTANT, Seen.EQUAL) for keys in sums.values())


class _Signature:
    def __init__(self, callee: Callee, ranks: Comparison) -> None:
        self._callee, self._ranks, self._sent = callee, ranks, ranks.sent(callee)
        keys = [k for k in ranks.keys if k.section == "functions" and k.owner == callee]
        self._inputs = [key for key in keys if not key.is_gradient and key.name != RESULT]
        self._shards = ShardEvidence(ranks)
        self._outputs = [key for key in keys if not key.is_gradient and key.name == RESULT]

    def slots(self) -> Iterator[tuple[str, Iterable[str]]]:
        seen = self._ranks.seen
        # As one that takes this rank's part of its input does.
        uses_rank = seen(*self._outputs) is Seen.DIFFERENT and seen(*self._inputs) is Seen.EQUAL
        if not (self._sent or uses_rank):
            return
        for key in self._inputs:
            yield key.name, self._input(key)
        results = [self._output(key) for key in self._outputs]
        # How many there are may depend on the number of ranks.
        if results and all(words == results[0] for words in results):
            yield RESULT if self._outputs[0].instance is None else EACH_RESULT, results[0]
        else:
            names = (f"{RESULT}.{key.instance}" for key in self._outputs)
            yield from zip(names, results, strict=True)
        for phase in (IN_FORWARD, IN_BACKWARD):
            yield phase, self._collectives(phase)

    def _input(self, key: SampleKey) -> list[str]:
        value, gradient = self._ranks.seen(key), self._ranks.seen(key.gradient)
        if value is Seen.DIFFERENT:
            return ["P" if self._is_summed(key) else self._varying(key)]
        if value is not Seen.EQUAL:
            return []
        return ["R" if gradient is Seen.DIFFERENT else "I" if gradient is Seen.EQUAL else EQUAL]

    def _varying(self, key: SampleKey) -> str:
        alike = [each for each in (*self._inputs, *self._outputs) if each.name == key.name]
        dim = self._shards.agreed([key] if key.name == RESULT else alike).dim
        return "V" if dim is None else shard(dim)

    def _is_summed(self, key: SampleKey) -> bool:
        sums = [summed_key(self._callee, s) for s in self._sent if s.phase == IN_FORWARD and s.adds]
        moved = (axis for x in self._ranks.traces for each, axis in x.summed if each == key)
        return any(map(self._ranks.is_crossed_by, moved)) or any(
            _numbers(trace, key) & _numbers(trace, each)
            for trace in self._ranks.traces
            for each in sums
        )

    def _output(self, key: SampleKey) -> list[str]:
        value, gradient = self._ranks.seen(key), self._ranks.seen(key.gradient)
        if value is Seen.DIFFERENT:
            return [self._varying(key)]
        forward = {sent.kind for sent in self._sent if sent.phase == IN_FORWARD}
        if value is not Seen.EQUAL and forward.isdisjoint(REPLICATING):
            return []
        if gradient is Seen.DIFFERENT or sums_equal_gradients(self._ranks, self._callee):
            return ["R"]
        if gradient is Seen.NOTHING:
            return [EQUAL]
        return ["I"]

    def _collectives(self, phase: str) -> set[str]:
        """What each call did."""
        return {
            " ".join(sorted({s.kind for s in sent if self._ranks.is_crossed_by(s.axis)}))
            or NO_COLLECTIVE
            for trace in self._ranks.traces
            for (when, _), sent in trace.calls.get(self._callee, {}).items()
            if when == phase
        }


def _numbers(trace: Trace, key: SampleKey) -> set[tuple[float, ...]]:
    samples = trace.samples.get(key, {}).values()
    return {tuple(sample.reading.numbers) for sample in samples if not sample.is_zero}
