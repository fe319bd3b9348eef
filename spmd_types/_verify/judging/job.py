"""The tapes of one run, with all that follows from their structure alone."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ..rewinding.functions import FunctionCalls, RewindWithFunctions
from ..rewinding.idle_reads import without_idle_reads
from ..rewinding.rewind import Truth, Weighing, WeightId
from ..rewinding.schedule import Schedule
from ..tape import BackwardEntry, CollectiveEntry, Entry, Source, Surroundings, Weight, read_tape
from .copies import CopyFinder, Role
from .pieces import Piece, Pieces
from .rounds import Passes, Rounds

_Entry = TypeVar("_Entry", bound=Entry)


class TapedJob:
    def __init__(self, folder: Path, world_size: int) -> None:
        self.world_size = world_size
        tapes = [read_tape(folder, rank) for rank in range(world_size)]
        self.schedule = Schedule(without_idle_reads(Schedule(tapes)))
        self._weighing = Weighing(self.schedule)
        self.weights = self._weighing.weights
        self.rounds = Rounds(self.schedule)
        self.copies = CopyFinder(self.schedule, self._weighing, self.rounds)
        self.pieces = Pieces(self.schedule, self.rounds, self.copies)
        self.functions = FunctionCalls(self.schedule, self._weighing)

    def entries(self, kind: type[_Entry]) -> Iterator[tuple[int, _Entry]]:
        return ((r, each) for each, r in self.schedule.rank_of.items() if isinstance(each, kind))

    def truth(self, passes: Passes, *, by_forward: bool = False, rounds: bool = False) -> Truth:
        return RewindWithFunctions(
            self.schedule, self._weighing, self.functions, by_forward=by_forward, rounds=rounds
        ).run(passes)

    @functools.cached_property
    def surroundings(self) -> Surroundings:
        found = [each for _, each in self.entries(Surroundings)]
        return Surroundings(
            frozenset().union(*(each.libraries for each in found)),
            frozenset().union(*(each.wrappers for each in found)),
            frozenset().union(*(each.widened for each in found)),
            any(each.declares_types for each in found),
        )

    @functools.cached_property
    def groups(self) -> Sequence[tuple[int, ...]]:
        """Those on which the script made collectives, and the world. The smallest come first."""
        used = {each.ranks for _, each in self.entries(CollectiveEntry)}
        return sorted(used | {tuple(range(self.world_size))}, key=lambda each: (len(each), each))

    def weight_read_by(self, rank: int, source: Source | None) -> WeightId | None:
        read = self._weighing.reads.get((rank, source.route or 0)) if source else None
        return None if read is None else WeightId(rank, read.weight)

    def backwards_after(self, rank: int, rounds: int) -> int:
        """How many backward passes a rank makes between so many rounds and its next."""
        own = (each for each in self.schedule.tapes[rank] if isinstance(each, BackwardEntry))
        return sum(self.rounds.number_of[each] == rounds for each in own)

    def name_of_piece(self, piece: Piece) -> str:
        """FSDP1's optimizer holds the model's own parameters, and its forward reads a flat one."""
        held = WeightId(piece.rank, piece.held.weight)
        is_better = self.weights[held].model or not self.weights[piece.weight].name
        return self.name_of(held if is_better else piece.weight)

    def name_of(self, weight: WeightId) -> str:
        """The same for its copies and shards, and for nothing else."""
        entry = self.weights[weight]
        # The first of its kind, since ranks may hold one model in different variables.
        role = self.copies.role_of[self.copies.with_role[self.copies.role_of[weight]][0]]
        if entry.name is None:
            return f"{_described(entry)} #{self._number_among_unnamed(role)}"
        namesakes, name, model = self._roles_named[entry.name], entry.name, role.model
        models = {each.model for each in namesakes if each.stage == role.stage}
        if model is not None and len(models) > 1:
            variables = [each and each.variable for each in models]
            is_distinct = model.variable and variables.count(model.variable) == 1
            kind = f"{model.kind}#{model.number + 1}" if model.number else model.kind
            name = f"{model.variable if is_distinct else kind}.{name}"
        if len({each.stage for each in namesakes}) > 1:
            name = f"{name} of stage {role.stage}"
        return name if model or not role.occurrence else f"{name} #{role.occurrence + 1}"

    @functools.cached_property
    def _roles_named(self) -> dict[str | None, list[Role]]:
        found: dict[str | None, list[Role]] = defaultdict(list)
        for role in self.copies.with_role:
            found[role.name].append(role)
        return found

    def _number_among_unnamed(self, role: Role) -> int:
        return self._roles_named[None].index(role) + 1


def _described(entry: Weight) -> str:
    return "parameter" if entry.is_parameter else "tensor"
