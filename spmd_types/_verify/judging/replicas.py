"""Side by side: weights, settings and state that should stay equal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import listed
from ..._core.distributed_calls import REDUCING
from ..._launch.failures import format_ranks
from ..rewinding.rewind import WeightId
from ..tape import BackwardEntry, CollectiveEntry, StateEntry, UpdateEntry
from ..values import Stored
from .copies import Copies
from .job import TapedJob
from .messages import finding, numbers
from .pieces import Piece, flat_real


class Accusation(NamedTuple):
    diagnostic: Diagnostic
    names: Sequence[str] = ()
    """The parameters that it makes wrong."""


class _Parting(NamedTuple):
    number: int
    """The round after which they differ."""
    copies: Copies
    ranks: tuple[int, int]


def pieces_in(job: TapedJob, number: int) -> list[Piece]:
    updates = job.rounds.updates_in(number)
    return [piece for u in updates for held in u.held for piece in job.pieces.of(u, held)]


def _differ(a: Stored, b: Stored, before: Stored | None) -> bool:
    """By more than kernels that are not deterministic explain."""
    if a == b or a.shape != b.shape:
        return False
    x, y = flat_real(a).double(), flat_real(b).double()
    step = (x - flat_real(before)).norm() if before and before.shape == a.shape else 0.0
    return not (x - y).norm() <= 1e-2 * step or (
        bool(x.isfinite().all()) != bool(y.isfinite().all())
    )


def _first_parting(
    job: TapedJob, copies: Copies, after: Mapping[WeightId, Stored]
) -> _Parting | None:
    values, first = job.copies.values, copies.members[0]
    last = job.rounds.aligned
    for number in range(1, last + 1):
        known = {each: values[each].get(number) for each in copies.members}
        if number == last and sum(map(bool, known.values())) < 2:
            known = {each: after.get(each) for each in copies.members}
        present = [(each, value) for each, value in known.items() if value]
        for other, value in present[1:]:
            if _differ(present[0][1], value, values[first].get(number - 1)):
                return _Parting(number - 1, copies, (present[0][0].rank, other.rank))
    return None


def _final_values(job: TapedJob) -> dict[WeightId, Stored]:
    """Those that every rank updates itself. A shard's owner has yet to send it round."""
    pieces = pieces_in(job, job.rounds.aligned - 1) if job.rounds.aligned else []
    whole = (each for each in pieces if each.here == slice(None))
    return {each.weight: each.held.after for each in whole if each.held.after}


def partings(job: TapedJob, excused: Collection[Copies]) -> Iterator[Accusation]:
    """Copies that part although they were given true gradients."""
    trained = {
        job.copies.of[p.weight] for n in range(job.rounds.aligned) for p in pieces_in(job, n)
    }
    after = _final_values(job)
    suspects = (each for each in trained if len(each.members) > 1 and each not in excused)
    found = [each for each in (_first_parting(job, x, after) for x in suspects) if each]
    if not found:
        return
    first = min(found, key=lambda each: (each.number, each.copies.members[0]))
    found.sort(key=lambda each: (each is not first, each.copies.members[0]))
    names = [job.name_of(member) for each in found for member in each.copies.members]
    own = [
        each for each in pieces_in(job, first.number) if job.copies.of[each.weight] is first.copies
    ]
    notes = [
        f"they are equal before update {first.number + 1}, and differ on "
        f"{format_ranks(first.ranks)} after it"
    ]
    advice = (
        "make the same update on every rank; or, if each rank updates a part, gather or broadcast\n"
        "the parts before the weight is next used"
    )
    if len({each.held.state for each in own}) > 1:
        notes.append("the optimizer's state differs between the ranks")
        advice = "load the optimizer's state on every rank, not on one"
    site = (own[0].update if own else job.rounds.updates_in(first.number)[0]).site
    message = f"the copies of {listed(names)} drift apart"
    yield Accusation(finding(Code.COPIES_PART, message, site, notes, advice), names)


def later_average(job: TapedJob, copies: Copies, number: int) -> CollectiveEntry | None:
    """The sum by which these copies, which part at this round, are later made equal again."""
    values, final, rounds = job.copies.values, _final_values(job), job.rounds
    moments = [
        (n, [values[each].get(n) for each in copies.members])
        for n in range(number + 1, rounds.made + 1)
    ]
    moments.append((rounds.aligned, [final.get(each) for each in copies.members]))
    start = values[copies.members[0]].get(number)
    equal_at = next(
        (n for n, own in moments if all(own) and len(set(own)) == 1 and own[0] != start), None
    )
    if equal_at is None or start is None:
        return None
    rank = copies.members[0].rank
    tape = job.schedule.tapes[rank]
    for entry in tape[tape.index(rounds.of_rank[rank][equal_at - 1].updates[0]) :]:
        if isinstance(entry, BackwardEntry):
            break
        if isinstance(entry, CollectiveEntry) and entry.kind in REDUCING:
            is_large = sum(each.region.numel for each in entry.inputs) >= start.numel
            if (
                is_large
                and not entry.of_gradients
                and all(each.route is None for each in entry.inputs)
            ):
                return entry
    return None


def unequal_settings(job: TapedJob) -> Iterator[Accusation]:
    for number in range(job.rounds.aligned):
        by_role: dict[object, list[Piece]] = defaultdict(list)
        for piece in pieces_in(job, number):
            by_role[job.copies.role_of[piece.weight]].append(piece)
        for setting in {name: 0 for own in by_role.values() for name in own[0].held.settings}:
            unequal = [own for own in by_role.values() if _varies(own, setting)]
            if not unequal:
                continue
            names = [job.name_of_piece(own[0]) for own in unequal]
            by_rank = {each.rank: each.held.settings.get(setting) for each in unequal[0]}
            values = [each for each in by_rank.values() if isinstance(each, float)]
            are_numbers = len(values) == len(by_rank)
            shown = numbers(values) if are_numbers else ", ".join(map(str, by_rank.values()))
            diagnostic = finding(
                Code.COPIES_PART,
                f"the ranks update {listed(names)} with different values of `{setting}`",
                unequal[0][0].update.site,
                [f"at update {number + 1}, `{setting}` is {shown} on {format_ranks(by_rank)}"],
                "step the scheduler on every rank, and give it only values that are the same "
                "on all,\n"
                "such as a loss that has been all-reduced",
            )
            yield Accusation(diagnostic, names)
            return


def _varies(pieces: Sequence[Piece], setting: str) -> bool:
    by_rank: dict[int, set[object]] = defaultdict(set)
    for each in pieces:
        by_rank[each.rank].add(each.held.settings.get(setting))
    return len({frozenset(values) for values in by_rank.values()}) > 1


def skipped_update(job: TapedJob) -> Iterator[Accusation]:
    """One rank makes an update that another, which holds the same weights, leaves out."""
    rounds, number = job.rounds, job.rounds.aligned
    passes = {
        rank: len(own[number].backwards) if number < len(own) else None
        for rank, own in enumerate(rounds.of_rank)
        if own
    }
    fewest = min(filter(None, passes.values()), default=None)
    makers = [rank for rank, count in passes.items() if count == fewest]
    ends = {rank: job.backwards_after(rank, number) for rank in passes if rank not in makers}
    # One that has not even made the backward was stopped, or has no more data.
    skippers = [rank for rank, count in ends.items() if fewest and count >= fewest]
    if not skippers:
        return
    update: UpdateEntry = rounds.of_rank[makers[0]][number].updates[0]
    pieces = pieces_in(job, max(number - 1, 0))
    shared = {job.copies.role_of[each.weight] for each in pieces if each.rank in skippers}
    names = [job.name_of_piece(p) for p in pieces if job.copies.role_of[p.weight] in shared]
    if not names:
        return
    diagnostic = finding(
        Code.COPIES_PART,
        f"the copies of {listed(names)} drift apart, since not every rank makes update "
        f"{number + 1}",
        update.site,
        [
            f"after the same backward, it is made on {format_ranks(makers)} and skipped on "
            f"{format_ranks(skippers)}"
        ],
        "decide together whether to skip a step: all-reduce the flag, such as "
        "isfinite(loss), first",
    )
    yield Accusation(diagnostic, names)


def _histories(
    job: TapedJob, read: Collection[tuple[int, int]]
) -> Mapping[tuple[str, int], Sequence[StateEntry]]:
    histories: dict[tuple[str, int], list[StateEntry]] = defaultdict(list)
    for rank, entry in job.entries(StateEntry):
        if (rank, entry.origin) in read:
            histories[entry.name, rank].append(entry)
    return histories


def frozen_apart(
    job: TapedJob, peers: Sequence[tuple[int, int]], read: Collection[tuple[int, int]]
) -> Iterator[Accusation]:
    """Frozen parameters that differ from the start, on ranks that each run the whole model."""
    firsts = {key: own[0] for key, own in _histories(job, read).items() if own[0].is_parameter}
    for a, b in peers:
        names = [
            name
            for (name, rank), own in firsts.items()
            if rank == a and firsts.get((name, b), own).value != own.value
        ]
        if names:
            diagnostic = finding(
                Code.STATE_PARTS,
                f"{format_ranks((a, b))} start with different values of {listed(names)}, which "
                "the loss reads and no gradient trains",
                firsts[names[0], a].written_at or job.rounds.updates_in(0)[0].site,
                ["the weights that are trained are the same on those ranks"],
                "build them under one seed, or broadcast them; copy a teacher from its student\n"
                "after DDP has wrapped that, not before",
            )
            yield Accusation(diagnostic)
            return


def state_that_parts(
    job: TapedJob, peers: Sequence[tuple[int, int]], read: Collection[tuple[int, int]]
) -> Iterator[Accusation]:
    """`peers` hold the same weights, and `read` are the ranks and origins that a loss reads."""
    histories = _histories(job, read)
    parted: dict[str, tuple[StateEntry, tuple[int, int]]] = {}
    last = (job.rounds.aligned, False)
    for a, b in peers:
        for (name, rank), own in histories.items():
            other = histories.get((name, b))
            if rank != a or not other or own[0].value != other[0].value:
                continue
            for moment in sorted({each.moment for each in (*own, *other) if each.moment <= last}):
                x, y = ([e for e in h if e.moment <= moment][-1:] for h in (own, other))
                if x and y and x[0].value != y[0].value and x[0].value.shape == y[0].value.shape:
                    parted.setdefault(name, (max(x[0], y[0], key=lambda e: e.moment), (a, b)))
    for is_parameter in (True, False):
        found = {
            name: each for name, each in parted.items() if each[0].is_parameter == is_parameter
        }
        if not found:
            continue
        entry, pair = next(iter(found.values()))
        notes = [f"it starts equal on {format_ranks(pair)}, and the loss reads it in training"]
        if "DDP" in job.surroundings.wrappers:
            notes.append(
                "DDP does not synchronise parameters that take no gradient"
                if is_parameter
                else (
                    "inside DDP, the broadcast of buffers hides this, by dropping what all ranks "
                    "but one have seen"
                )
            )
        kind = "parameter" if is_parameter else "buffer"
        diagnostic = finding(
            Code.COPIES_PART if is_parameter else Code.STATE_PARTS,
            f"the copies of the {kind}{'s' * (len(found) > 1)} {listed(found)} drift apart",
            entry.written_at or job.rounds.updates_in(0)[0].site,
            notes,
            "update it on every rank, with values that are the same on all: all-reduce them first",
        )
        yield Accusation(diagnostic)
