"""Giving a profile's samples, in place of values, numbers that are equal where values would be."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ..._profiles.record.traces import Moment, Sample, SampleKey, Trace
from .provenance import Equality

_Series = dict[Moment, Sample]


def solved(recorded: Mapping[int, Trace], equal: Mapping[int, Equality]) -> dict[int, Trace]:
    """`recorded` has a trace for each stage's rank in `equal`, and for their neighbours."""
    samples: dict[int, dict[SampleKey, _Series]] = {}
    for base, equality in equal.items():
        probes = _probes(recorded[base])
        numbers = {at: equality.number_of(probe) for at, probe in probes.items()}
        samples[base] = _with_numbers(recorded[base], numbers)
        for axis, rank in equality.neighbours.items():
            theirs = {
                at: numbers[at]
                if at in probes and equality.agree(axis, probes[at], probe)
                else hash((rank, probe))
                for at, probe in _probes(recorded[rank]).items()
            }
            samples[rank] = _with_numbers(recorded[rank], theirs)
    return {rank: dataclasses.replace(recorded[rank], samples=x) for rank, x in samples.items()}


def _probes(trace: Trace) -> dict[tuple[SampleKey, Moment], int]:
    """Only a parameter's first: its updates go through flat buffers, which blur what is equal."""
    return {
        (key, moment): int(sample.reading.numbers[0])
        for key, series in trace.samples.items()
        for moment, sample in list(series.items())[: 1 if _is_parameter(key) else None]
    }


def _is_parameter(key: SampleKey) -> bool:
    return key.section in ("parameters", "variables") and not key.is_gradient


def _with_numbers(
    trace: Trace, numbers: Mapping[tuple[SampleKey, Moment], int]
) -> dict[SampleKey, _Series]:
    samples: dict[SampleKey, _Series] = {key: {} for key in trace.samples}
    for (key, moment), number in numbers.items():
        sample = trace.samples[key][moment]
        samples[key][moment] = sample._replace(reading=sample.reading._replace(numbers=[number]))
    return samples
