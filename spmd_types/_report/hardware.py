"""The device and link figures behind estimated times."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from .records import Group, Precision, TimelineEvent

_LEAST: Final = 1e-6
_MOST: Final = 1e12
_DIRECT: Final = ("send", "recv")
_TENSOR_CORE_FACTORS: Final = {Precision.FP8: 2, Precision.HALF: 1, Precision.TF32: 0.5}


def _figure(default: float, unit: str, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"unit": unit, "meaning": meaning})


@dataclass(frozen=True)
class Hardware:
    """The defaults are round figures for a cluster of H100s, somewhat below their peaks."""

    tflops: float = _figure(600, "TFLOP/s", "16-bit matrix products; FP8 has twice, TF32 half")
    fp32_tflops: float = _figure(50, "TFLOP/s", "other matrix products")
    memory_gib: float = _figure(79.2, "GiB", "the memory of a device")
    memory_gb_s: float = _figure(2500, "GB/s", "the bandwidth of that memory")
    kernel_us: float = _figure(3, "µs", "the least time that a kernel takes")
    node_size: float = _figure(8, "ranks", "the devices in a node")
    node_gb_s: float = _figure(350, "GB/s", "what a rank can send within its node")
    network_gb_s: float = _figure(45, "GB/s", "what a rank's own network card can send")
    latency_us: float = _figure(5, "µs", "a collective's delay, for each doubling of its ranks")

    @staticmethod
    def of(figures: Mapping[str, object]) -> Hardware:
        """Raises ValueError, naming the figure at fault."""
        names = [field.name for field in dataclasses.fields(Hardware)]
        numbers = {}
        for name, given in figures.items():
            if name not in names:
                raise ValueError(f"there is no figure {name!r:.40}; there are {', '.join(names)}")
            try:
                number = float(given)  # type: ignore[arg-type]
            except (TypeError, ValueError, OverflowError):
                number = -1
            if name == "node_size" and not (number >= 1 and number.is_integer()):
                raise ValueError(f"node_size must be a whole number above 0, not {given!r:.40}")
            least = 0 if name.endswith("_us") else _LEAST
            if not least <= number <= _MOST:
                raise ValueError(
                    f"{name} must be a number from {least:g} to {_MOST:g}, not {given!r:.40}"
                )
            numbers[name] = number
        return Hardware(**numbers)

    def table(self) -> list[dict[str, Any]]:
        fields = dataclasses.fields(self)
        return [{"name": f.name, "value": getattr(self, f.name), **f.metadata} for f in fields]

    def seconds(self, event: TimelineEvent) -> float:
        group = event.group
        if group is None:
            factor = _TENSOR_CORE_FACTORS.get(event.precision)
            rate = self.fp32_tflops if factor is None else factor * self.tflops
            busy = max(event.flops / (rate * 1e12), event.nbytes / (self.memory_gb_s * 1e9))
            return max(busy, self.kernel_us * 1e-6)
        rounds = 1 if event.name in _DIRECT else (group.size - 1).bit_length()
        return rounds * self.latency_us * 1e-6 + self._nanoseconds_sending(event, group) * 1e-9

    def _nanoseconds_sending(self, event: TimelineEvent, group: Group) -> float:
        next_node = (group.ranks[0] // self.node_size + 1) * self.node_size
        neighbours, sent = (
            bisect.bisect_left(group.ranks, next_node),
            _bytes_sent(event, group.size),
        )
        if neighbours == group.size:
            return sent / self.node_gb_s
        if event.name in _DIRECT:
            return sent / self.network_gb_s
        if event.name == "all_to_all":  # Each piece goes straight to its rank.
            near, far = neighbours - 1, group.size - neighbours
            return event.nbytes / group.size * max(near / self.node_gb_s, far / self.network_gb_s)
        # NCCL runs a ring through the network card of each of the group's ranks in a node.
        between = neighbours * self.network_gb_s
        return sent / (min(between, self.node_gb_s) if neighbours > 1 else between)


def _bytes_sent(event: TimelineEvent, size: int) -> float:
    """By one rank, on a ring."""
    if event.name in ("send", "recv", "broadcast", "reduce"):
        return event.nbytes
    return event.nbytes * (size - 1) / size * (2 if event.name == "all_reduce" else 1)
