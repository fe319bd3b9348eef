"""The account of a run's trained parameters: each is verified, wrong or unknown."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from .codes import Code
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


@dataclass(frozen=True)
class ParameterVerdict:
    name: str
    standing: Standing
    doubt: Doubt | None = None
    """For one that is unknown."""
    code: str | None = None
    """That of the finding, for one that is wrong."""
    distance: float | None = None
    """From its true gradient, relative to that, if it was measured."""


@dataclass(frozen=True)
class Verdict:
    """`verify` lists the parameters in the order of backward."""

    parameters: tuple[ParameterVerdict, ...] = ()
    ranks: int = 1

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
        """One for all that are unknown."""
        names: dict[Doubt, list[str]] = {}
        for each in self.parameters:
            if each.standing is Standing.UNKNOWN and each.doubt:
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
        advice = ";\n".join(dict.fromkeys(doubt.remedy for doubt in names))
        return Diagnostic(code.id, code.severity, message, where, tuple(notes), advice)


def listed(names: Iterable[str], most: int = _MOST_NAMED) -> str:
    """Such as "`a`, `b` and 3 more"."""
    quoted: Sequence[str] = [f"`{name}`" for name in dict.fromkeys(names)]
    if len(quoted) > most:
        quoted = [*quoted[: most - 1], f"{len(quoted) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))
