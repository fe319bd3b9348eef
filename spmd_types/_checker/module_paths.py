"""The paths of a model's modules, free of wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from torch import nn

WRAPPED_NAMES: Final = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
"""What DDP, `torch.compile`, a checkpoint wrapper and FSDP1 call the module that they wrap."""


def paths_in(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`root.named_modules()`, in which a wrapper and what it wraps have one path."""
    modules, paths = dict(root.named_modules()), {"": ""}
    for name, module in modules.items():
        if name:
            parent, _, last = name.rpartition(".")
            is_wrapped = _wraps(modules[parent], last)
            paths[name] = paths[parent] if is_wrapped else f"{paths[parent]}.{last}".lstrip(".")
        yield paths[name], module


def _wraps(parent: nn.Module, name: str) -> bool:
    if name == "module":  # Anyone may use that name.
        return isinstance(parent, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    return name in WRAPPED_NAMES


def only_wraps(parent: nn.Module, name: str) -> bool:
    """As `paths_in` has it, or as a framework's wrapper does that holds nothing but `module`."""
    is_alone = list(parent._modules) == ["module"] and not parent._parameters
    return is_alone or _wraps(parent, name)
