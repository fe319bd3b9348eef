"""What the user calls a tensor. Names are searched for only when there is something to report."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._core.diagnostics.locations import is_library
from .._torch.frames import stack
from .._torch.private import DisableTorchFunction
from .memory import is_leaf, is_parameter, region_of, same_storage, type_of
from .tags import origin_of

_MOST_FRAMES_WITH_VARIABLES = 3
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")
_DTYPES = {"float": "f", "bfloat": "bf", "uint": "u", "int": "i", "complex": "c"}

_known_roots: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def name_of(tensor: Any, *, search_heap: bool = False) -> str | None:
    """A qualified name if `tensor` is a module's state or its gradient, else a variable's name."""
    if not isinstance(tensor, torch.Tensor):
        return None
    with DisableTorchFunction():
        name = _name_in_modules(tensor, [*modules_on_stack(), *_known_roots])
        if name is None and (search_heap or is_parameter(tensor)):
            name = _name_in_modules(tensor, all_root_modules())
        return name or variable_name(tensor)


def module_name(module: torch.nn.Module | None = None) -> str | None:
    """The qualified name of `module`, by default the innermost one that is running."""
    running = modules_on_stack()
    module = module if module is not None else running[-1] if running else None
    for root in running:
        for name, candidate in root.named_modules():
            if candidate is module and name:
                return str(name)
    return None if module is None else type(module).__name__


def describe(value: Any) -> str:
    """Such as `f32[4, 8] {tp: P}`."""
    typ = type_of(value)
    shown = "untyped" if typ is None else "unknown" if typ.open and not typ.axes else repr(typ)
    if not isinstance(value, torch.Tensor):
        return shown
    with DisableTorchFunction():
        dtype = str(value.dtype).removeprefix("torch.")
        for long, short in _DTYPES.items():
            if dtype.startswith(long):
                dtype = short + dtype.removeprefix(long)
                break
        sizes = "nested" if value.is_nested else ", ".join(map(str, value.shape))
        return f"{dtype}[{sizes}] {shown}"


def tabulate(rows: Sequence[tuple[str, Any]]) -> list[str]:
    """One aligned line for each named tensor: its type, and where that came from."""
    cells = [(name.strip("`"), describe(value), origin_of(value)) for name, value in rows]
    widths = [max((len(str(row[column])) for row in cells), default=0) for column in (0, 1)]
    return [
        f"{name:{widths[0]}}  {typ:{widths[1]}}   {origin or ''}".rstrip()
        for name, typ, origin in cells
    ]


def quoted_name(tensor: Any, otherwise: str) -> str:
    name = name_of(tensor)
    return otherwise if name is None else f"`{name}`"


def input_at(index: int) -> str:
    """What stands for an operand that no variable holds."""
    return f"its {_ORDINALS[index]} input" if index < len(_ORDINALS) else f"its input #{index + 1}"


def modules_on_stack() -> list[torch.nn.Module]:
    """The modules whose methods are on the stack, outermost first."""
    selves = (f.f_locals.get("self") for f in stack() if f.f_code.co_varnames[:1] == ("self",))
    modules: dict[int, Any] = {id(self): self for self in selves if _is_module(self)}
    return list(reversed(modules.values()))


def _is_module(value: object) -> bool:
    # Not `isinstance`, which would wake lazy proxies. A module may also be half built.
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)


def all_root_modules() -> list[torch.nn.Module]:
    base = torch.nn.Module  # The test is made here first, as the heap is large.
    modules = [x for x in gc.get_objects() if issubclass(type(x), base) and _is_module(x)]
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def _name_in_modules(tensor: torch.Tensor, roots: Sequence[torch.nn.Module]) -> str | None:
    for root in roots:
        for name, state in (*root.named_parameters(), *root.named_buffers()):
            if found := _relation(tensor, state, name):
                if type(root).__hash__ is not None:
                    _known_roots.add(root)
                # A bare `weight` could be any layer's.
                owner = None if "." in name else variable_holding(root)
                return found if owner is None else f"{owner}.{found}"
    return None


def user_variables() -> Iterator[list[tuple[str, Any]]]:
    frames = (frame for frame in stack() if not is_library(frame))
    for frame in itertools.islice(frames, _MOST_FRAMES_WITH_VARIABLES):
        yield list(frame.f_locals.items())


def variable_holding(module: torch.nn.Module) -> str | None:
    variables = itertools.chain.from_iterable(user_variables())
    return next((name for name, value in variables if value is module and name != "self"), None)


def variable_name(tensor: torch.Tensor) -> str | None:
    for everything in user_variables():
        variables = [(n, v) for n, v in everything if issubclass(type(v), torch.Tensor)]
        for name, value in sorted(variables, key=lambda item: item[1] is not tensor):
            is_related = value is tensor or is_parameter(value)
            if is_related and name.isidentifier() and (found := _relation(tensor, value, name)):
                return found
    return _distant_name(tensor) if is_parameter(tensor) else None


def _distant_name(parameter: torch.Tensor) -> str | None:
    """One that no module holds may be a global, or an attribute of a trainer."""
    for frame in (each for each in stack() if not is_library(each)):
        owner = frame.f_locals.get("self")
        attributes = vars(owner) if type(owner).__dictoffset__ else {}
        for name, value in (*frame.f_locals.items(), *attributes.items(), *frame.f_globals.items()):
            if value is parameter and name.isidentifier():
                return str(name)
    return None


def _relation(tensor: torch.Tensor, other: torch.Tensor, name: str) -> str | None:
    if _same_memory(tensor, other):
        return name
    main_grad = getattr(other, "main_grad", None)  # Where Megatron keeps gradients.
    if isinstance(main_grad, torch.Tensor) and _same_memory(tensor, main_grad):
        return f"{name}.main_grad"
    grad = other.grad if is_leaf(other) else None
    return f"{name}.grad" if grad is not None and _same_memory(tensor, grad) else None


def _same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (getattr(x, "_local_tensor", x) for x in (a, b))  # A DTensor has no memory itself.
    return a is b or (same_storage(a, b) and region_of(b).contains(region_of(a)))
