"""Whether another branch of the graph holds the gradient that a backward was given.

Reference counts say whether anything else holds its memory, and the graph whether that can be a
gradient with the same elements, as the two that `a + b` sends back are.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._runtime.scope import RunningPass
from ..._torch.private import has_storage, storage_use_count

_FORKS = re.compile(r"(Add|Addmm|Baddbmm|Addcmul|Addcdiv|IndexAdd|ScatterAdd)Backward\d")
_PASSES_ON = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Transpose|T|Permute|Squeeze|Unsqueeze|Alias|Clone|Expand|"
    r"ToCopy|Cat|Stack|Sub)Backward\d"
)


class Holders(NamedTuple):
    """How many references a gradient has, and how many its base and its storage have."""

    tensor: int
    base: int
    storage: int


def holders_of(grad: Tensor) -> Holders | None:
    if type(grad) is not Tensor or not has_storage(grad):
        return None
    base, storage = grad._base, grad.untyped_storage()
    users = storage_use_count(storage._cdata) - (base is not None)
    return Holders(grad._use_count(), 0 if base is None else base._use_count(), users)  # type: ignore[attr-defined]


@functools.cache
def _unshared() -> Holders:
    """The counts of a view that nothing else holds. They differ between versions of PyTorch."""
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> None:
            seen.append(holders_of(grad))

    with torch.enable_grad(), torch.utils._python_dispatch._disable_current_modes():
        x = torch.ones(2, 2, device="cpu", requires_grad=True)
        (Probe.apply(x).t() * 2).sum().backward()  # type: ignore[no-untyped-call]
    assert seen[0] is not None
    return seen[0]


def is_shared(holders: Holders | None, node: Any, backward: RunningPass) -> bool:
    if holders is None or all(a <= b for a, b in zip(holders, _unshared(), strict=True)):
        return False
    nodes, seen = [(node, False)], {(node, False)}
    for reached, is_joined in nodes:
        for consumer in backward.consumers_of(reached):
            is_custom, name = isinstance(consumer, BackwardCFunction), consumer.name()
            branches = sum(following is not None for following, _ in consumer.next_functions)
            if branches > 1 and _FORKS.fullmatch(name):
                return True
            # A sum sends back an expanded tensor, so the terms that were stacked get one slice.
            if is_joined and name.startswith("SumBackward"):
                return True
            passes_on = is_custom or _FORKS.fullmatch(name) or _PASSES_ON.fullmatch(name)
            step = consumer, is_joined or (branches > 1 and name.startswith(("Stack", "Cat")))
            if passes_on and step not in seen:
                seen.add(step)
                nodes.append(step)
    return False
