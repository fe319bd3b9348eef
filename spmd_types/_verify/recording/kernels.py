"""What kind of thing an op does to memory, and the plain copies that some ops amount to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._torch.arguments import tensors_in

Pairs: TypeAlias = Iterable[tuple[Tensor, Tensor]]
_Arguments: TypeAlias = Mapping[str, Any]

# Their schemas do not say that they only make aliases, or only wait.
_ALIASING: Final = frozenset(
    """_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk set_ resize_ record_stream
    wait_tensor _wrap_tensor_autograd resize_storage_bytes_""".split()  # noqa: SIM905
)


def _joined(named: _Arguments, result: Tensor) -> Pairs:
    parts = [part for part in named["tensors"] if part.numel()]
    dim = named.get("dim", 0)
    return zip(parts, result.split([part.size(dim) for part in parts], dim), strict=False)


def _padded(named: _Arguments, result: Tensor) -> Pairs:
    source, pad = named["self"], named["pad"]
    for dim, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        kept = source.size(-dim) + min(before, 0) + min(after, 0)
        source = source.narrow(-dim, max(-before, 0), kept)
        result = result.narrow(-dim, max(before, 0), kept)
    return [(source, result)]


def _split(named: _Arguments, result: Any) -> Pairs:
    whole = named.get("self", named.get("all_gather_output"))
    sizes = named.get("split_sizes", named.get("all_gather_input_split_sizes"))
    return zip(whole.split(sizes, named.get("dim", 0)), named.get("out") or result, strict=True)


def _gathered_in(named: _Arguments, result: Any) -> Pairs:
    parts = named["all_gather_inputs"]
    return zip(parts, result[0].split([part.numel() for part in parts]), strict=True)


def _copied(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return source if source.shape == target.shape else source.expand(target.shape), target


COPIES: Final[Mapping[str, Callable[[_Arguments, Any], Pairs]]] = {
    **dict.fromkeys(("clone", "_to_copy"), lambda named, result: [(named["self"], result)]),
    "copy_": lambda named, _: [_copied(named["src"], named["self"])],
    "_foreach_copy_": lambda named, _: map(_copied, named["src"], named["self"]),
    "cat": _joined,
    "stack": lambda named, result: zip(
        named["tensors"], result.unbind(named.get("dim", 0)), strict=True
    ),
    "constant_pad_nd": _padded,
    "split_with_sizes_copy": _split,
    "all_gather_copy_in": _gathered_in,
}
"""From an op's arguments and result, each source with its target."""


class Traits(NamedTuple):
    name: str
    """Such as `add_`."""
    family: str
    """Such as `add`, for `_foreach_add_` too."""
    parameters: tuple[str, ...]
    writes: tuple[str, ...]
    only_aliases: bool
    reads_values: bool
    allocates: bool
    is_random: bool
    is_aten: bool
    is_elementwise: bool

    def named(self, args: Sequence[Any], kwargs: _Arguments) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}

    def written(self, named: _Arguments) -> list[Tensor]:
        return tensors_in([named.get(name) for name in self.writes]) if self.writes else []


@functools.cache
def traits_of(func: Any) -> Traits:
    if not hasattr(func, "_schema"):  # A higher-order op.
        return Traits(func.name(), "", (), (), False, True, False, False, False, False)
    name, arguments = func._opname, func._schema.arguments
    is_aten = func.namespace == "aten"
    is_factory = is_aten and (name.endswith("_like") or name.startswith("new_"))
    return Traits(
        name,
        name.removeprefix("_foreach_").strip("_"),
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        func.is_view or name in _ALIASING or torch.Tag.inplace_view in func.tags,
        not is_factory,
        is_aten and "empty" in name.split("_"),
        torch.Tag.nondeterministic_seeded in func.tags,
        is_aten,
        torch.Tag.pointwise in func.tags
        or (name.startswith(("_foreach_", "_fused_")) and name.endswith("_")),
    )


def keep_versions(traits: Traits, args: Sequence[Any], kwargs: _Arguments) -> None:
    """Under a dispatch mode a foreach op bumps none, and a view's gradient then goes wrong."""
    if traits.writes and traits.name.startswith("_foreach_"):
        torch.autograd.graph.increment_version(traits.written(traits.named(args, kwargs)))
