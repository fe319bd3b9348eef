"""What the checker knows of one operation, and one call of it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from .._core.rules.axis import LinearGroups
from .._core.rules.sharding import DimMap
from .._runtime.scalar import Scalar, plain
from .._torch.arguments import leaves, tensors_in

Groups: TypeAlias = str | Callable[["BoundCall"], str]
Names: TypeAlias = str | Callable[["BoundCall"], str]


class Result(enum.Enum):
    """Where the values of an operation's result come from."""

    COMPUTED = enum.auto()
    """From its operands."""
    ZERO = enum.auto()
    LITERAL = enum.auto()
    """From Python numbers: `ones`, `full`, `tensor`, `fill_`."""
    CONSTANT = enum.auto()
    """From Python numbers too, but nobody sums them across ranks: `arange`, `eye`."""
    RANDOM = enum.auto()
    EMPTY = enum.auto()
    """Nowhere: the memory is uninitialised."""
    READ = enum.auto()
    """The result is a Python value taken from the operands: `item`, `tolist`."""
    METADATA = enum.auto()
    """The operation looks at no values, and is never checked."""


@dataclass(frozen=True)
class Op:
    """A row of the tables. Parameter names are written in one string, separated by spaces.

    A rule may depend on a call's shapes, dtypes, ints, bools, strings and Nones, and on whether a
    float is zero, since the checker's memo is keyed on those. `dims` may also depend on which
    strides are zero. It must not depend on other values.
    """

    name: str
    params: str = "input"
    """The positional parameters. `*name` gathers the rest, as in `view(input, *size)`."""
    linear: Groups = ""
    """The groups of parameters that it is jointly linear in, separated by `|`.

    `add` has "input other" and `mul` has "input | other". A member that is None or not given counts
    as zero, and a list stands for all its items. `each:name` is a group for each item of a list.
    """
    dims: Callable[[BoundCall], DimMap | None] | None = None
    """None, or a rule that returns None, leaves the question to DTensor."""
    like: str = ""
    """Parameters that give only a shape, dtype or device, and so are not operands."""
    result: Result | Callable[[BoundCall], Result] = Result.COMPUTED
    """For the results that are not COMPUTED, a `like` tensor lends the type that they report."""
    writes: Names = ""
    """Parameters that it writes to, besides `out=` and the receiver of an in-place form."""
    overwrites: bool = False
    """Whether the in-place form replaces all of its receiver without reading it."""
    view: bool = False
    """Whether the result may share memory with the first argument."""
    pointwise: bool = False
    """Whether each element of the result comes from the same element of each operand."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other keywords for its parameters."""
    unread: Names = ""
    """Parameters whose values a call ignores, as `addmm` does its first when `beta` is 0."""
    adds: bool = False
    """Whether it is the plain addition with which losses and gradients are accumulated."""
    divisor: Callable[[float], float] | None = None
    """What it divides its input by, when `other` is this number, which is not zero."""
    own_shape: bool = False
    """Whether `like` gives only a dtype and a device, as in `new_zeros`."""
    varies_with_like: bool = False
    """Whether the Python numbers that it takes may differ between ranks where `like` does."""


def rows(names: str, params: str = "input", linear: Groups = "", **fields: Any) -> list[Op]:
    """The same row under each of `names`. `F.name` or `Tensor.name` is for that spelling alone."""
    return [Op(name, params, linear, **fields) for name in names.split()]


class Argument(NamedTuple):
    """An operand: a tensor, a `Scalar`, or a number in a position where the op is linear."""

    param: str
    value: Any


_ALIASES = {"self": "input", "x": "input", "x1": "input", "a": "input", "A": "input"}
_ALIASES |= {"x2": "other", "axis": "dim", "keepdims": "keepdim"}


class BoundCall:
    """The arguments of one call, by name."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.op = op
        self.arguments: dict[str, Any] = {}
        params = op.params.split()
        for position, value in enumerate(args):
            name = params[position] if position < len(params) else f"argument_{position + 1}"
            if name.startswith("*"):
                rest = args[position:]
                packed = len(rest) == 1 and isinstance(value, (list, tuple))
                self.arguments[name[1:]] = tuple(value if packed else rest)
                break
            self.arguments[name] = value
        for name, value in kwargs.items():
            if name not in params:
                name = op.aliases.get(name) or _ALIASES.get(name, name)
            self.arguments[name] = value
        self.outputs: Sequence[torch.Tensor] = ()
        """The tensors in the result. The checker sets them before it asks for `dims`."""

    @functools.cached_property
    def operands(self) -> list[Argument]:
        return list(self._operands())

    @functools.cached_property
    def _groups(self) -> list[list[str]]:
        return [group.split() for group in self._ask(self.op.linear).split("|") if group]

    def __getitem__(self, name: str) -> Any:
        """The argument, with a `Scalar` as its value, or None if it was not given."""
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        if isinstance(value, (list, tuple)) and any(isinstance(v, (Scalar, slice)) for v in value):
            return tuple(map(plain, value))
        return default if value is None else plain(value)

    @property
    def result(self) -> Result:
        result: Result = self._ask(self.op.result)
        return result

    def linear_groups(self) -> LinearGroups:
        groups = []
        for group in self._groups:
            names = [name.removeprefix("each:") for name in group]
            members = [at for at, operand in enumerate(self.operands) if operand.param in names]
            groups += [members] if names == group else [[at] for at in members]
        return [frozenset(members) for members in groups]

    def tensors(self, params: Iterable[str]) -> list[torch.Tensor]:
        return tensors_in([self.arguments.get(name) for name in params])

    def written(self) -> list[torch.Tensor]:
        return self.tensors(self._ask(self.op.writes).split())

    def _operands(self) -> Iterator[Argument]:
        ignored = {*self.op.like.split(), *self._ask(self.op.unread).split()}
        # An operator may well read a parameter called `out`, as a backward kernel does.
        if "out" not in self.op.params.split() or "out" in self._ask(self.op.writes).split():
            ignored.add("out")
        linear = {name for group in self._groups for name in group}
        for name, value in self.arguments.items():
            for leaf in leaves(value):
                if isinstance(leaf, torch.Tensor):
                    if name not in ignored:
                        yield Argument(name, leaf)
                elif isinstance(leaf, Scalar) or (name in linear and _is_number(leaf)):
                    yield Argument(name, leaf)

    def _ask(self, rule: Any) -> Any:
        return rule(self) if callable(rule) else rule


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)) or (
        type(value).__module__ == "numpy"
    )
