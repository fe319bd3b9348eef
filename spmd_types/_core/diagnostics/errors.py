"""The exceptions that refuse a program."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..mesh_axis import MeshAxis, axis_argument, axis_key, axis_label, group_argument
from .codes import Code
from .diagnostic import Diagnostic
from .locations import Location, user_location


class SpmdTypeError(RuntimeError):
    """A program is ill typed. `diagnostic` holds the finding as data."""

    def __init__(self, msg: str, *, context: str | None = None) -> None:
        super().__init__(msg)
        self.context = context
        self.diagnostic = Diagnostic(Code.USER_ERROR.id, "error", str(msg), user_location())

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message}\n\n{self.context}" if self.context else message


class RedistributeError(SpmdTypeError):
    """A collective takes an axis off a dim on which another axis is nested inside it."""


class DTensorPropagationError(SpmdTypeError):
    """The result of an operation on sharded tensors has no sharding that a spec can state."""


class SpmdTypeWarning(UserWarning):
    """A finding that does not stop the program. `diagnostic` holds it as data."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic


def diagnose(
    code: Code,
    message: str,
    *,
    notes: Iterable[str] = (),
    help: str | None = None,
    axis: MeshAxis | None = None,
    location: Location | None = None,
) -> Diagnostic:
    """A finding at `location`, which is the user's current call unless given."""
    key = None if axis is None else axis_key(axis)
    where = location or user_location()
    help = _with_usable_axis(help, axis)
    return Diagnostic(code.id, code.severity, message, where, tuple(notes), help, key)


def _with_usable_axis(advice: str | None, axis: MeshAxis | None) -> str | None:
    """A label in quotes is a valid argument only if it is a name in the current mesh."""
    if advice is None or axis is None:
        return advice
    return advice.replace(f'"{axis_label(axis)}"', axis_argument(axis))


def error_for(
    diagnostic: Diagnostic, error_class: type[SpmdTypeError] = SpmdTypeError
) -> SpmdTypeError:
    error = error_class(str(diagnostic))
    error.diagnostic = diagnostic
    error.__suppress_context__ = True  # The `Conflict` behind it means nothing to users.
    return error


def refusal(code: Code, message: str, **details: Any) -> SpmdTypeError:
    """The exception for `diagnose(code, message, **details)`."""
    return error_for(diagnose(code, message, **details))


class Conflict(Exception):
    """A pure rule's objection, which knows its operands only by position.

    The texts are templates: `{op}` is the operation, `{axis}` the axis, `{group}` its process
    group, and `{0}`, `{1}` the operands listed in `culprits`. Whoever called the rule knows their
    names, and calls `error`.
    """

    def __init__(
        self,
        code: Code,
        message: str,
        axis: MeshAxis | None = None,
        culprits: Sequence[int] = (),
        *,
        why: str | None = None,
        help: str | None = None,
        advises_all_reduce: bool = False,
        error_class: type[SpmdTypeError] = SpmdTypeError,
    ) -> None:
        super().__init__(message)
        self.code, self.message, self.axis, self.culprits = code, message, axis, tuple(culprits)
        self.why, self.help, self.error_class = why, help, error_class
        self.advises_all_reduce = advises_all_reduce
        """Whether `help` is to reduce a gradient by hand, which is wrong under DDP or FSDP."""

    def diagnostic(
        self,
        op: str,
        names: Sequence[str],
        notes: Iterable[str] = (),
        location: Location | None = None,
        axis_name: str | None = None,
    ) -> Diagnostic:
        """Word the objection. `names` has an entry for every operand of the rule."""
        axis = axis_name if self.axis is None else axis_label(self.axis)

        group = "group" if self.axis is None else group_argument(self.axis)

        def word(template: str) -> str:
            culprits = (names[index] for index in self.culprits)
            return template.format(*culprits, op=op, axis=axis, group=group)

        return Diagnostic(
            self.code.id,
            self.code.severity,
            word(self.message),
            location or user_location(),
            (*notes, word(self.why)) if self.why else tuple(notes),
            _with_usable_axis(self.help and word(self.help), self.axis),
            axis_name if self.axis is None else axis_key(self.axis),
        )

    def error(self, op: str, names: Sequence[str], notes: Iterable[str] = ()) -> SpmdTypeError:
        return error_for(self.diagnostic(op, names, notes), self.error_class)


def verbatim(text: object) -> str:
    """`text`, made safe to put into a `Conflict`'s template."""
    return str(text).replace("{", "{{").replace("}", "}}")
