"""Equations in the style of einsum, such as `...k,nk->...n`, and what they say of dims.

A letter names a dim, `_` is a dim that must not be sharded, and `...` stands for any number.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Final, NamedTuple, TypeAlias

from ..diagnostics.codes import Code
from ..diagnostics.errors import Conflict, verbatim
from .sharding import DimMap, Whole

ELLIPSIS: Final = "..."
_WHOLE: Final = Whole("the equation marks that dim `_`")

Term: TypeAlias = tuple[str, ...]
LinearIn: TypeAlias = int | Sequence[int | Sequence[int]]


class Equation(NamedTuple):
    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]

    def __str__(self) -> str:
        return "->".join(",".join(map("".join, terms)) for terms in self)


def parse_equation(text: str) -> Equation:
    """Raises TypeError if `text` is malformed. It may have several outputs."""
    if not isinstance(text, str):
        raise TypeError(f"`equation` must be a string such as 'mk,kn->mn', got {text!r}")
    return _parse(text)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Equation:
    sides = text.replace(" ", "").split("->")
    if len(sides) != 2:
        raise TypeError(f"equation {text!r} must have exactly one '->'")
    inputs, outputs = (tuple(_term(term, text) for term in side.split(",")) for side in sides)
    if not all(inputs):
        raise TypeError(f"equation {text!r} has an empty input; write '...' for a 0-d operand")
    known = {"_"}.union(*inputs)
    for token in (token for term in outputs for token in term if token not in known):
        raise TypeError(f"equation {text!r} has {token!r} in its output, but in no input")
    return Equation(inputs, outputs)


def _term(term: str, text: str) -> Term:
    before, ellipsis, after = term.partition(ELLIPSIS)
    if ELLIPSIS in after:
        raise TypeError(f"equation {text!r} has two '...' in the term {term!r}")
    seen = set()
    for letter in (before + after).replace("_", ""):
        if not letter.isalpha():
            raise TypeError(f"equation {text!r} has {letter!r}; a dim is a letter, '_' or '...'")
        if letter in seen:
            raise TypeError(f"equation {text!r} has {letter!r} twice in the term {term!r}")
        seen.add(letter)
    return (*before, ellipsis, *after) if ellipsis else tuple(before)


def linear_groups(
    linear_in: LinearIn, operands: int, *, may_overlap: bool = False
) -> tuple[frozenset[int], ...]:
    """`(0, 1)` is linear in each of two operands, and `((0, 1),)` in both jointly."""
    groups = [_items(item) for item in _items(linear_in)]
    seen = set()
    for index in (index for group in groups for index in group):
        if type(index) is not int or not 0 <= index < operands:
            raise TypeError(
                f"`linear_in` takes operand positions from 0 to {operands - 1}, got {index!r}"
            )
        if index in seen and not may_overlap:
            raise TypeError(f"`linear_in` names operand {index} twice")
        seen.add(index)
    return tuple(frozenset(group) for group in groups if group)  # type: ignore[arg-type]


def _items(value: object) -> Sequence[object]:
    return value if isinstance(value, (tuple, list)) else (value,)


@functools.lru_cache(maxsize=4096)
def dim_map(equation: Equation, ndims: tuple[int, ...], output: int = 0) -> DimMap:
    """The labels of operands with `ndims` dims, and of one output. Raises a `Conflict`.

    Every label that the output lacks is summed over.
    """
    covered = _ellipsis_dims(equation, ndims)
    inputs = tuple(_labels(term, covered, _WHOLE) for term in equation.inputs)
    result = _labels(equation.outputs[output], covered, None)
    summed = frozenset(label for labels in inputs for label in labels) - {_WHOLE, *result}
    return DimMap(inputs, (result,), summed)


def _labels(term: Term, covered: int, blank: Hashable) -> tuple[Hashable, ...]:
    labels: list[Hashable] = []
    for token in term:
        labels += range(covered) if token == ELLIPSIS else [blank if token == "_" else token]
    return tuple(labels)


def _ellipsis_dims(equation: Equation, ndims: Sequence[int]) -> int:
    covered: dict[int, int] = {}
    for at, (term, ndim) in enumerate(zip(equation.inputs, ndims, strict=True)):
        spare = ndim - len(term) + (ELLIPSIS in term)
        if spare < 0 or (spare and ELLIPSIS not in term):
            raise Conflict(
                Code.BAD_DECLARATION,
                f"{{0}} has {ndim} dims, which do not fit its term `{''.join(term)}` "
                f"in `{verbatim(equation)}`",
                culprits=[at],
            )
        if ELLIPSIS in term:
            covered.setdefault(spare, at)
    if len(covered) > 1:
        (few, first), (many, second), *_ = covered.items()
        raise Conflict(
            Code.BAD_DECLARATION,
            f"in `{verbatim(equation)}`, `...` covers {few} dims of {{0}} but {many} of {{1}}",
            culprits=[first, second],
        )
    return next(iter(covered), 0)
