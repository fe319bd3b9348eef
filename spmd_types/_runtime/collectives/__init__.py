"""Differentiable collectives and conversions. They act the same with checking on and off."""

from .operations import (
    all_gather,
    all_reduce,
    all_to_all,
    convert,
    invariant_to_replicate,
    redistribute,
    reduce_scatter,
    reinterpret,
    shard,
    unshard,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "convert",
    "invariant_to_replicate",
    "redistribute",
    "reduce_scatter",
    "reinterpret",
    "shard",
    "unshard",
]
