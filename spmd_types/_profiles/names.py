"""Names for code and tensors that hold in another checkout, at another size and depth."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .._core.diagnostics.locations import user_frame
from .._runtime.functions.typecheck_method import forward_signature

_LONGEST_FLAG: Final = 32
_NOT_BEHAVIOUR: Final = ("annotation", "returns", "type_comment", "kind", "ctx")


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def calling_function() -> str:
    frame = user_frame()
    return "" if frame is None else f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def argument_names(module: nn.Module, count: int) -> list[str]:
    """For the first `count` positional arguments of the module's `forward`."""
    names = _positional(getattr(module.forward, "__func__", None))[1:]
    return [*names[:count], *map(str, range(len(names), count))]


@functools.lru_cache(maxsize=1024)
def _positional(function: Any) -> tuple[str, ...]:
    code = getattr(function and inspect.unwrap(function), "__code__", None)
    return () if code is None else tuple(code.co_varnames[: code.co_argcount])


def named_arguments(cls: type, args: Sequence[Any], kwargs: Any) -> list[tuple[str, Any]]:
    """The arguments of a Function, in order. All that go to `*args` have one name."""
    positional, rest, _ = forward_signature(cls)
    names = [*positional, *[f"*{rest}"] * len(args)]
    return [*zip(names, args, strict=False), *kwargs.items()]


def call_of(arguments: Sequence[tuple[str, Any]]) -> str:
    """Such as `x, weight, gather=True`: what may choose a Function's behaviour, but no size."""
    parts = []
    for name, value in arguments:
        if isinstance(value, (Tensor, ProcessGroup)):
            parts.append(name)
        elif isinstance(value, bool) or (isinstance(value, str) and len(value) <= _LONGEST_FLAG):
            parts.append(f"{name}={value!r}")
    return ", ".join(dict.fromkeys(parts))


def content_hash(cls: type) -> str:
    """Of a Function's methods, without their comments, layout, docstrings and type hints."""
    methods = (getattr(cls, name) for name in ("forward", "setup_context", "backward"))
    own = [
        each
        for each in map(inspect.unwrap, methods)
        if each.__module__ != "torch.autograd.function"
    ]
    return hashlib.sha256("\n".join(map(_content, own)).encode()).hexdigest()[:12]


@functools.lru_cache(maxsize=1024)
def _content(function: Callable[..., Any]) -> str:
    try:
        source = inspect.getsource(function)
        # Not dedented, which fails on a comment or a string that starts further left.
        tree: Any = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source).body[0]
    except (OSError, TypeError, SyntaxError):
        code = getattr(function, "__code__", None)
        return repr(code and code.co_names)
    return " ".join(_tokens(tree.body[0] if isinstance(tree, ast.If) else tree))


def _tokens(node: Any) -> Iterator[str]:
    """Unlike `ast.dump`, the same in every version of Python."""
    if isinstance(node, ast.Constant):
        yield ascii(node.value)
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for name, value in ast.iter_fields(node):
            if name not in _NOT_BEHAVIOUR and value not in (None, []):
                yield name
                yield from _tokens(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                yield from _tokens(item)
    else:
        yield ascii(node)


def map_tensors(value: Any, name: str, change: Callable[[str, Tensor], Tensor]) -> Any:
    """Call `change` for each tensor in an argument. Containers are copied only if one changes."""
    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, Mapping):
        new = {k: map_tensors(v, f"{name}[{k!r}]", change) for k, v in value.items()}
        return new if type(value) is dict and any(new[k] is not value[k] for k in new) else value
    if isinstance(value, (list, tuple)):
        items = [map_tensors(v, f"{name}[{at}]", change) for at, v in enumerate(value)]
        if type(value) in (list, tuple) and any(
            a is not b for a, b in zip(items, value, strict=True)
        ):
            return type(value)(items)
    return value
