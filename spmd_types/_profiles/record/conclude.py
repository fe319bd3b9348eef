"""From the traces of one run to a profile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.errors import diagnose
from ..profile import EQUAL, IN_BACKWARD, IN_FORWARD, OF_STAGES, Entry, Profile, Stage, shard
from .shards import Finding, ShardEvidence, without_shared_dims
from .signatures import signatures, sums_equal_gradients
from .stages import Pipeline, find_pipeline
from .traces import Comparison, SampleKey, Seen, Trace, strongest

_MOST_NAMES: Final = 5


@dataclass
class Inferred:
    profile: Profile = field(default_factory=Profile)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What a person should confirm."""


def infer(traces: Mapping[int, Trace], tolerance: float = 0.0) -> Inferred:
    inferred, compared = Inferred(), {}
    axes = {name: axis for trace in traces.values() for name, axis in trace.axes.items()}
    pipeline = find_pipeline(traces, axes)
    for name, axis in axes.items():
        if name != pipeline.name:
            ranks = Comparison(traces, axis, tolerance)
            if ranks.seen(*ranks.keys) is Seen.DIFFERENT:
                compared[name] = ranks
            else:
                inferred.diagnostics += [_idle(name)] * bool(ranks.keys)
    known = [*compared, *([] if pipeline.name is None else [pipeline.name])]
    if not known:
        inferred.diagnostics = [_nothing(len(traces), bool(inferred.diagnostics))]

    entries: dict[Stage | None, list[Entry]] = {None: [*signatures(traces, compared, tolerance)]}
    for part in pipeline.parts(traces):
        evidence = [_AxisEvidence(name, job, job.among(part)) for name, job in compared.items()]
        for stage, entry in _entries(part, evidence, pipeline):
            entries.setdefault(stage, []).append(entry)
        for along in evidence:
            inferred.diagnostics += along.drift()
            inferred.remarks += along.remarks()
    staged = {stage: each for stage, each in entries.items() if stage is not None}
    inferred.profile = Profile.of(known, entries[None], staged)
    return inferred


def _entries(
    traces: Mapping[int, Trace], evidence: Sequence[_AxisEvidence], pipeline: Pipeline
) -> Iterator[tuple[Stage | None, Entry]]:
    """Those of ranks that run the same code."""
    alike: dict[tuple[Stage | None, str, str, str], list[SampleKey]] = {}
    for key in dict.fromkeys(key for each in traces.values() for key in each.samples):
        if key.section in OF_STAGES and not key.is_gradient:
            stage = pipeline.stage_of(traces, key)
            alike.setdefault((stage, key.section, key.owner, key.name), []).append(key)
        elif key.section == "losses":
            for along in evidence:
                yield None, ((key.section, key.owner, along.name), along.loss(key))
            if pipeline.name is not None:
                yield None, ((key.section, key.owner, pipeline.name), ["P"])
    for (stage, *path), keys in alike.items():
        dims = without_shared_dims({along.name: along.sharding(keys) for along in evidence})
        for along in evidence:
            words = {word for key in keys for word in along.tensor(key)}
            if along.name in dims and "V" in words:
                words.add(shard(dims[along.name]))
            yield stage, ((*path, along.name), words)
        if stage is not None:  # Each stage has its own parameters and its own data.
            yield stage, ((*path, stage.axis), ["V"])


class _AxisEvidence:
    """Values tell V from the rest, and gradients tell R from I."""

    def __init__(self, name: str, job: Comparison, ranks: Comparison) -> None:
        """`ranks` are those of one stage. How gradients start is a matter of the whole `job`."""
        self.name, self.ranks, self._shards = name, ranks, ShardEvidence(ranks)
        self._tensors = [key for key in ranks.keys if not key.is_gradient]
        phases = {sent.phase for sent in job.sent()}
        if any(job.is_crossed_by(axis) for trace in job.traces for axis in trace.converted):
            phases = {IN_FORWARD, IN_BACKWARD}
        self._reduced = {
            key
            for trace in ranks.traces
            for key, axis in trace.reduced
            if ranks.is_crossed_by(axis)
        }
        losses = job.seen(*(key for key in job.keys if key.section == "losses"))
        has_shares = job.seen(*(k for k in job.keys if k.is_gradient)) is Seen.DIFFERENT
        # Every rank counts an equal loss if backward sums what is equal, or if it was made
        # equal by no Function, and so by nothing that has a backward.
        self._counts_copies = losses is not Seen.DIFFERENT and (
            sums_equal_gradients(job) or (has_shares and IN_FORWARD not in phases)
        )
        # A gradient that starts as a share becomes whole only where some backward communicates.
        self._has_only_shares = self._counts_copies or (
            losses is Seen.DIFFERENT and IN_BACKWARD not in phases
        )
        self._starts_whole = losses is not Seen.DIFFERENT and not self._counts_copies

    def _section(self, name: str) -> list[SampleKey]:
        return [key for key in self._tensors if key.section == name]

    def sharding(self, keys: Sequence[SampleKey]) -> Finding:
        return self._shards.agreed(keys)

    def loss(self, key: SampleKey) -> list[str]:
        seen = self.ranks.seen(key)
        if seen is Seen.DIFFERENT:
            return ["P"]
        return ["R"] if self._counts_copies else ["I"] if seen is Seen.EQUAL else []

    def tensor(self, key: SampleKey) -> list[str]:
        if self._shards.is_placed(key):
            return ["V"]
        value, gradient = self.ranks.seen(key), self.ranks.seen(key.gradient)
        if value is not Seen.EQUAL:
            return ["V"] if value is Seen.DIFFERENT else []
        if key.gradient not in self.ranks.keys:
            return [EQUAL]
        if gradient is Seen.DIFFERENT or self._has_only_shares:
            return ["R"]
        if gradient is Seen.EQUAL:
            return ["I"]
        # Such as the last bias under a mean. What the program does with its gradient decides.
        if key in self._reduced:
            return ["R"]
        is_whole = gradient is Seen.CONSTANT and self._starts_whole and None not in self._reduced
        return ["I" if is_whole else EQUAL]

    def _parted(self, start: Iterable[Seen]) -> list[SampleKey]:
        """The parameters that began like that, ended different, and have no annotation."""
        found = []
        for key in self._section("parameters") + self._section("variables"):
            history = list(self.ranks.history(key).values())
            stated = (axis for trace in self.ranks.traces for axis in trace.stated.get(key, ()))
            is_stated = any(map(self.ranks.is_crossed_by, stated)) or self._shards.is_placed(key)
            if strongest(history) is Seen.DIFFERENT and history[0] in start and not is_stated:
                found.append(key)
        return found

    def drift(self) -> list[Diagnostic]:
        keys = self._parted([Seen.EQUAL])
        if not keys:
            return []
        shares = self.ranks.seen(keys[0].gradient) is Seen.DIFFERENT
        found = diagnose(
            Code.REPLICAS_DRIFT,
            f"the copies of `{keys[0].instance[1]}` start equal on `{self.name}`, and drift apart",
            notes=[
                *([f"so do those of {_listed(keys[1:])}"] if keys[1:] else []),
                *([f"each rank of `{self.name}` computes its own gradient for it"] * shares),
            ],
            help=f"sum or average the gradient over `{self.name}` before the update\n"
            "if these are shards or experts, seed them differently or declare them V",
        )
        location = next((trace.update for trace in self.ranks.traces if trace.update), None)
        return [replace(found, location=location, axis=self.name)]

    def remarks(self) -> list[str]:
        keys = self._parted([Seen.NOTHING, Seen.CONSTANT])
        remark = f"taken for shards on `{self.name}`, having started as constants: {_listed(keys)}"
        return [remark] * bool(keys)


def _listed(keys: Iterable[SampleKey]) -> str:
    names = list(dict.fromkeys(f"`{key.name}`" for key in keys))
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _nothing(world_size: int, saw_tensors: bool) -> Diagnostic:
    if world_size == 1:
        why, advice = "one rank has no other to be compared with", "give --nproc 2 or more"
    elif saw_tensors:
        why = "all ranks had the same values throughout"
        advice = "give them different data or different shards"
    else:
        why = "the ranks called no module, Function or backward that could be compared"
        advice = "record a run that initialises a process group and trains for a few steps"
    code = Code.NOTHING_CHECKED
    return Diagnostic(code.id, code.severity, f"nothing was recorded: {why}", help=advice)


def _idle(name: str) -> Diagnostic:
    code = Code.NOT_IN_PROFILE
    return Diagnostic(
        code.id,
        code.severity,
        f"nothing is learnt on `{name}`: its ranks had the same values throughout",
        help="give them different data or different shards",
        axis=name,
    )
