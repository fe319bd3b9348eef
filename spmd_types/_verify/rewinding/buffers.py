"""A number for each element of a rank's memory: its gradient, or the weight that it becomes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..tape import Region


class Buffers:
    """Each storage has one for each route. Floats that meet are added; integers are labels."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._flat: dict[int, dict[int, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._flat)

    def __contains__(self, region: Region | None) -> bool:
        return region is not None and region.storage in self._flat

    def add(self, region: Region, route: int, values: Tensor) -> None:
        by_route = self._flat.setdefault(region.storage, {})
        if route not in by_route:
            by_route[route] = torch.zeros(max(region.capacity, region.end), dtype=self._dtype)
        put(_reaching(by_route, route, region), region, values)

    def peek(self, region: Region, route: int) -> Tensor | None:
        by_route = self._flat.get(region.storage, {})
        return view(_reaching(by_route, route, region), region) if route in by_route else None

    def take(
        self, region: Region, wanted: Callable[[int], bool] = lambda route: True
    ) -> dict[int, Tensor]:
        """Read and clear, by route: what is being undone has overwritten this memory."""
        by_route, found = self._flat.get(region.storage, {}), {}
        for route in list(filter(wanted, by_route)):
            flat = _reaching(by_route, route, region)
            found[route] = part = view(flat, region)
            if region.numel < len(flat):
                found[route] = part.clone()
                part.zero_()
            if region.numel >= len(flat) or not flat.any():
                del by_route[route]
        if not by_route:
            self._flat.pop(region.storage, None)
        return found

    def forget(self, region: Region) -> None:
        """The storage did not exist before this point."""
        self._flat.pop(region.storage, None)


def _reaching(by_route: dict[int, Tensor], route: int, region: Region) -> Tensor:
    """A storage may have had another size at another time."""
    if (lacking := region.end - len(by_route[route])) > 0:
        by_route[route] = torch.nn.functional.pad(by_route[route], (0, lacking))
    return by_route[route]


def view(flat: Tensor, region: Region) -> Tensor:
    return flat.as_strided(region.shape, region.strides, region.offset)


def put(flat: Tensor, region: Region, values: Tensor) -> None:
    values = values.reshape(region.shape).to(flat.dtype)
    is_label = not flat.is_floating_point()
    expanded = [d for d, n in enumerate(region.shape) if n > 1 and not region.strides[d]]
    if expanded and region.numel:
        values = (values.amax if is_label else values.sum)(expanded, keepdim=True)
        region = region._replace(shape=tuple(values.shape))
    if _overlaps_itself(region):
        places = view(torch.arange(len(flat)), region).flatten()
        flat.scatter_reduce_(0, places, values.flatten(), "amax" if is_label else "sum")
    elif is_label:
        view(flat, region).clamp_(min=values)
    else:
        view(flat, region).add_(values)


def _overlaps_itself(region: Region) -> bool:
    """As the windows of `unfold` do."""
    reach = 0
    for stride, size in sorted(zip(region.strides, region.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False
