"""Running a Function's `spmd_typecheck`, and seeing that it accounts for every tensor."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, TypeVar

import torch

from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._torch.arguments import tensors_in
from .. import memory
from ..scope import Phase, current_scope, enter
from ..tracebacks import api_boundary
from .hook_run import HookRun
from .rules import output

_Result = TypeVar("_Result")
_Value = TypeVar("_Value")

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NO_SETUP_CONTEXT = torch.autograd.Function.setup_context


class _Hook(NamedTuple):
    returns: bool
    names: tuple[str, ...]
    optional: frozenset[str]
    takes_all: bool


class ForwardSignature(NamedTuple):
    """The parameters of a `forward`, without `ctx`."""

    positional: tuple[str, ...]
    rest: str | None
    """The name of its `*args`."""
    defaults: Mapping[str, Any]


# The caches are keyed on functions, since a class may be given another hook at any time.
@functools.lru_cache(maxsize=1024)
def _read_hook(hook: Callable[..., Any]) -> _Hook:
    parameters = list(inspect.signature(hook).parameters.values())
    returns = all(p.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD) for p in parameters)
    named = [
        p
        for p in (parameters if returns else parameters[1:])
        if p.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    ]
    return _Hook(
        returns,
        tuple(p.name for p in named),
        frozenset(p.name for p in named if p.default is not Parameter.empty),
        any(p.kind is Parameter.VAR_KEYWORD for p in parameters),
    )


@functools.lru_cache(maxsize=1024)
def _read_forward(forward: Callable[..., Any], takes_ctx: bool) -> ForwardSignature:
    parameters = inspect.signature(forward).parameters.values()
    positional = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
    return ForwardSignature(
        positional[1:] if takes_ctx else positional,
        next((p.name for p in parameters if p.kind is Parameter.VAR_POSITIONAL), None),
        {p.name: p.default for p in parameters if p.default is not Parameter.empty},
    )


def forward_signature(cls: Any) -> ForwardSignature:
    takes_ctx = getattr(cls, "setup_context", _NO_SETUP_CONTEXT) is _NO_SETUP_CONTEXT
    return _read_forward(cls.forward, takes_ctx)


def _hook_of(cls: Any) -> _Hook:
    hook = getattr(cls, "spmd_typecheck", None)
    if not callable(hook):
        raise TypeError(f"{cls.__name__}.spmd_typecheck must be a static method, got {hook!r}")
    return _read_hook(hook)


def hook_shape(cls: type) -> tuple[bool, tuple[str, ...]]:
    """Whether the hook returns its outputs' types, and the arguments of `forward` that it names."""
    hook = _hook_of(cls)
    return hook.returns, hook.names


def bind_forward_args(cls: type, args: Sequence[object]) -> dict[str, object]:
    """The arguments of `forward` by name: no `ctx`, defaults filled in, `*args` as a tuple."""
    positional, rest, defaults = forward_signature(cls)
    bound = dict(zip(positional, args, strict=False))
    for name in positional[len(args) :]:
        if name not in defaults:
            raise TypeError(f"{cls.__name__}.forward needs the argument `{name}`")
        bound[name] = defaults[name]
    if rest is not None:
        bound[rest] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        raise TypeError(
            f"{cls.__name__}.forward takes {len(positional)} arguments: {len(args)} given"
        )
    for name, value in defaults.items():
        bound.setdefault(name, value)
    return bound


def hook_kwargs(
    cls: type, forward_args: Mapping[str, _Value], names: Iterable[str] | None = None
) -> dict[str, _Value]:
    """The part of `forward_args` that the hook asks for."""
    hook = _hook_of(cls)
    kwargs = dict(forward_args) if hook.takes_all else {}
    for name in hook.names if names is None else names:
        if name in forward_args:
            kwargs[name] = forward_args[name]
        elif name not in hook.optional:
            raise TypeError(
                f"{cls.__name__}.spmd_typecheck names `{name}`, which is not a parameter of "
                f"its forward({', '.join(forward_args)})"
            )
    return kwargs


@api_boundary
def run_typecheck(cls: type, func: Callable[..., _Result], args: Sequence[object]) -> _Result:
    """Call `func(*args)` unchecked, and type its result by the `spmd_typecheck` of `cls`."""
    hook_kwargs(cls, bind_forward_args(cls, args))
    with enter(current_scope().replace(paused=True)):
        result = func(*args)
    apply_hook(cls, args, result)
    return result


def apply_hook(cls: Any, args: Sequence[Any], result: Any, caller: Phase | None = None) -> None:
    """Type `result`, which `forward` gave for `args`. Raises `SpmdTypeError`.

    `caller` is the phase in which the Function was applied, by default the current one. In backward
    and inside another Function, an untyped argument is unknown.
    """
    scope = current_scope()
    if scope.phase is not Phase.DECLARATION:
        with enter(scope.replace(phase=Phase.DECLARATION)):
            return apply_hook(cls, args, result, caller or scope.phase)
    arguments = bind_forward_args(cls, args)
    kwargs = hook_kwargs(cls, arguments)
    inputs = {id(x): name for name, value in arguments.items() for x in tensors_in(value)}
    with HookRun(cls.__name__, inputs, caller or Phase.PROGRAM) as run:
        if not _hook_of(cls).returns:
            cls.spmd_typecheck(result, **kwargs)
        elif (returned := cls.spmd_typecheck(**kwargs)) is not None:
            output(result, returned)
    _require_complete(cls.__name__, [n for x, n in inputs.items() if x not in run.covered], result)


def _require_complete(name: str, uncovered: Sequence[str], result: Any) -> None:
    for at, tensor in enumerate(tensors_in(result)):
        if memory.type_of(tensor) is None:
            raise refusal(
                Code.BAD_DECLARATION,
                f"`{name}.spmd_typecheck` gives no type to tensor output {at}",
                help="return a type for each output; or take the result as the first, positional "
                "parameter, and annotate it with rules.output or assert_type",
            )
    if uncovered:
        listed = ", ".join(f"`{argument}`" for argument in dict.fromkeys(uncovered))
        raise refusal(
            Code.BAD_DECLARATION,
            f"`{name}.spmd_typecheck` does not account for {listed}",
            help="pass every tensor argument to a `rules` operation or to assert_type, or to "
            "rules.ignore if it has no bearing on the outputs' types",
        )
