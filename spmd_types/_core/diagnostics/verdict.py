"""The account of a run's trained parameters: each is verified, wrong or unknown."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from .codes import CODES, Code, Layer
from .diagnostic import Diagnostic
from .locations import Location

_MOST_NAMED: Final = 6


class Standing(enum.IntEnum):
    """Of two accounts of one parameter, the greater holds."""

    VERIFIED = enum.auto()
    UNKNOWN = enum.auto()
    WRONG = enum.auto()


class Doubt(NamedTuple):
    """Why the way from the loss to an update could not be followed, and what would let it be."""

    reason: str
    remedy: str
    location: Location | None = None


class WantOfTypes(Doubt):
    """One that a tensor from an unchecked step may cause in a correct program."""


@dataclass(frozen=True)
class ParameterVerdict:
    name: str
    standing: Standing
    doubt: Doubt | None = None
    """For one that is unknown."""
    code: str | None = None
    """That of the finding which makes it wrong, or which left it unknown."""
    distance: float | None = None
    """From its true gradient, relative to that, if it was measured."""


@dataclass(frozen=True)
class Verdict:
    """`verify` lists the parameters in the order of backward."""

    parameters: tuple[ParameterVerdict, ...] = ()
    ranks: int = 1
    stage: int = 0
    """Of one rank's verdict. Ranks of one pipeline stage hold the same parameters."""
    handed_on: ParameterVerdict | None = None
    """Of one rank's verdict: what holds of earlier stages, if it sends them a doubtful gradient."""

    @property
    def trained(self) -> int:
        return len(self.parameters)

    @property
    def verified(self) -> int:
        return self.count(Standing.VERIFIED)

    @property
    def wrong(self) -> int:
        return self.count(Standing.WRONG)

    @property
    def unknown(self) -> int:
        return self.count(Standing.UNKNOWN)

    def count(self, standing: Standing) -> int:
        return sum(each.standing is standing for each in self.parameters)

    def counts(self) -> dict[str, int]:
        order = (Standing.VERIFIED, Standing.WRONG, Standing.UNKNOWN)
        return {"trained": len(self.parameters), **{s.name.lower(): self.count(s) for s in order}}

    def __str__(self) -> str:
        (_, trained), *standings = self.counts().items()
        ranks = f" on {self.ranks} ranks" if self.ranks > 1 else ""
        if not trained:
            return f"No parameter was updated{ranks}."
        parts = ", ".join(f"{count} {name}" for name, count in standings if count)
        return f"{trained} trained parameter{'s' * (trained != 1)}{ranks}: {parts}."

    def warning(self) -> Diagnostic | None:
        """One for all that are unknown, except those for which an error has been reported."""
        names: dict[Doubt, list[str]] = {}
        for each in self.parameters:
            if each.standing is Standing.UNKNOWN and each.doubt and not each.code:
                names.setdefault(each.doubt, []).append(each.name)
        if not names:
            return None
        unknown = [name for own in names.values() for name in own]
        where = next(filter(None, (doubt.location for doubt in names)), None)
        notes = [
            f"{listed(own) + ': ' if len(names) > 1 else ''}{doubt.reason}"
            + (f", at {doubt.location}" if doubt.location not in (None, where) else "")
            for doubt, own in names.items()
        ]
        code = Code.UNKNOWN_PARAMETERS
        message = f"{listed(unknown)} could not be verified"
        remedies = [part for doubt in names for part in doubt.remedy.split(";\n")]
        # One that several share, as a last resort, comes once and last.
        advice = ";\n".join(list(dict.fromkeys(remedies[::-1]))[::-1])
        return Diagnostic(code.id, code.severity, message, where, tuple(notes), advice)

    def explained_by(self, code: str, *, standing: Standing) -> Verdict:
        """Those that have this standing are unknown, for a finding that is about the whole run."""
        doubt = hidden_by(code)
        return replace(
            self,
            parameters=tuple(
                replace(each, standing=Standing.UNKNOWN, doubt=each.doubt or doubt, code=code)
                if each.standing is standing and not each.code
                else each
                for each in self.parameters
            ),
        )

    def doubted(self, doubt: Doubt) -> Verdict:
        """With those that are verified made unknown."""
        parameters = (
            graver(each, ParameterVerdict(each.name, Standing.UNKNOWN, doubt))
            for each in self.parameters
        )
        return replace(self, parameters=tuple(parameters))

    def despite(self, diagnostics: Iterable[Diagnostic]) -> Verdict:
        """Some errors undo what types have proved of the other parameters.

        Ranks that differ break the premise, unless the parameters at fault are known. A factor
        that varies shows in the update of a copy, but not in that of a shard.
        """
        pinned = {each.code for each in self.parameters if each.standing is Standing.WRONG}
        found = list(diagnostics)
        errors = (each.code for each in found if each.severity == "error")
        codes = [
            code
            for code in errors
            if code == Code.PARAMETER_OVERWRITTEN.id
            or (CODES[code].layer is Layer.RANKS and code not in pinned)
        ]
        # Types give a collective its result at once, so they cannot tell what was read.
        codes += [each.code for each in found if each.code == Code.READ_BEFORE_WAIT.id]
        return self.explained_by(codes[0], standing=Standing.VERIFIED) if codes else self


TURN_GRAPHS_OFF: Final = "turn CUDA graphs off for this run"


def hidden_by(code: str) -> Doubt:
    return Doubt(f"it was not followed past the error {code}", f"fix {code} first")


def graver(first: ParameterVerdict | None, second: ParameterVerdict) -> ParameterVerdict:
    """Of two accounts of one parameter, the one that holds."""
    return second if first is None or second.standing > first.standing else first


def staged_name(name: str, stage: int) -> str:
    """For a name that several stages of a pipeline use."""
    return f"{name} (stage {stage})"


def told_apart(parameters: Iterable[ParameterVerdict]) -> tuple[ParameterVerdict, ...]:
    """A name that comes again gets a number."""
    seen: Counter[str] = Counter()
    renamed = []
    for each in parameters:
        seen[each.name] += 1
        count = seen[each.name]
        renamed.append(each if count == 1 else replace(each, name=f"{each.name} #{count}"))
    return tuple(renamed)


def listed(names: Iterable[str], most: int = _MOST_NAMED) -> str:
    """Such as "`a`, `b` and 3 more"."""
    quoted: Sequence[str] = [f"`{name}`" for name in dict.fromkeys(names)]
    if len(quoted) > most:
        quoted = [*quoted[: most - 1], f"{len(quoted) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))
