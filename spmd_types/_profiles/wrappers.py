"""Names for modules and their state that are the same with and without wrappers."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Final

from torch import Tensor, nn

from .._checker.modules import WRAPPED_NAMES
from .._torch.fsdp import is_flat_parameter, is_flattened, is_fsdp_unit
from .names import qualified


class Naming:
    """A wrapper has no name of its own, and a class that PyTorch has swapped keeps its old one."""

    def inside(self, module: nn.Module) -> nn.Module | None:
        """What `module` wraps, if it is a wrapper."""
        if len(module._modules) != 1:
            return None
        ((name, child),) = module._modules.items()
        # Anyone may call a part `module`, but only a wrapper takes whatever arguments it is given.
        is_wrapper = name in WRAPPED_NAMES and (name != "module" or _takes_anything(module))
        return child if is_wrapper else None

    def class_of(self, module: nn.Module) -> type:
        """`fully_shard` and `replicate` give a module a new class, with a mixin before its own."""
        cls: type = type(module)
        while len(cls.__bases__) == 2 and cls.__name__.endswith(cls.__bases__[1].__name__):
            if not cls.__module__.startswith("torch.distributed."):
                break
            cls = cls.__bases__[1]
        return cls

    def is_silent(self, parent: nn.Module, name: str) -> bool:
        """Whether a pattern leaves out this step from `parent` to its child."""
        return name in parent._modules and self.inside(parent) is not None

    def layer(self, module: nn.Module) -> nn.Module:
        return self.unwrapped(module)

    def unwrapped(self, module: nn.Module) -> nn.Module:
        while (inner := self.inside(module)) is not None:
            module = inner
        return module

    def owner(self, root: nn.Module) -> str:
        return qualified(self.class_of(root))

    def pattern(self, root: nn.Module, name: str) -> str:
        """A numbered block is `*`. A numbered layer, such as `2:Linear`, keeps place and class."""
        parts, module = [], root
        for part in name.split(".") if name else ():
            child = module._modules.get(part)
            if not part.isdecimal():
                parts += [part] * (not self.is_silent(module, part))
            elif child is None:
                parts.append(f"{part}:Parameter")
            else:
                layer = self.layer(child)
                parts.append("*" if layer._modules else f"{part}:{self.class_of(layer).__name__}")
            module = module if child is None else child
        return ".".join(parts)

    def keys(self, model: nn.Module) -> set[tuple[str, str]]:
        """The owner and the pattern of the model and of each part that holds parameters."""
        root = self.unwrapped(model)
        parts = [name for name, part in root.named_modules() if part._parameters or not name]
        return {(self.owner(root), self.pattern(root, name)) for name in parts}


class SpelledNaming(Naming):
    """That of profiles from 0.4.0, which spell out FSDP, and a DDP inside a model."""

    def inside(self, module: nn.Module) -> nn.Module | None:
        is_seen = type(module).__module__.startswith("torch.") and _FSDP1 not in module._modules
        return super().inside(module) if is_seen else None

    def class_of(self, module: nn.Module) -> type:
        return type(module)

    def is_silent(self, parent: nn.Module, name: str) -> bool:
        return name in WRAPPED_NAMES - {_FSDP1, "module"}

    def layer(self, module: nn.Module) -> nn.Module:
        return module


NAMING: Final = Naming()
SPELLED_NAMING: Final = SpelledNaming()
_FSDP1: Final = "_fsdp_wrapped_module"


def _takes_anything(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and code.co_argcount == 1 and bool(code.co_flags & inspect.CO_VARARGS)


def _views_of_flat_parameter(module: nn.Module) -> list[tuple[str, Tensor]]:
    """FSDP1 leaves them as plain attributes."""
    found = vars(module).items()
    return [(name, x) for name, x in found if isinstance(x, Tensor) and is_flat_parameter(x._base)]


def has_own_parameters(module: nn.Module) -> bool:
    has_plain = any(each is not None for each in module._parameters.values())
    return has_plain or bool(_views_of_flat_parameter(module))


def unit_parameters(unit: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Those that are whole while `unit` runs, without the parts that FSDP gathers later."""
    for name, tensor in unit._parameters.items():
        if tensor is not None and not (is_flat_parameter(tensor) or is_flattened(tensor)):
            yield prefix + name, tensor
    yield from ((prefix + name, view) for name, view in _views_of_flat_parameter(unit))
    for name, child in unit._modules.items():
        if child is not None and not is_fsdp_unit(child):
            yield from unit_parameters(child, f"{prefix}{name}.")
