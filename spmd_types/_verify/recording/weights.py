"""The leaves that a script differentiates with respect to: who they are, and who shares them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._checker.modules import ModuleTree, model_around, paths_in, running_module
from ..._core.axis_types import I, R, V
from ..._runtime.mesh.axes import ranks_along
from ..._runtime.naming import all_root_modules, variable_holding, variable_name
from ..._runtime.tags import is_dtensor, is_stated, own_type
from ..tape import Model, Region, Weight, WeightRead
from .writer import TapeWriter, has_values, local_part


class Weights:
    def __init__(self, writer: TapeWriter, tree: ModuleTree) -> None:
        self._writer, self._tree = writer, tree
        # A weak reference would stop `Module.to` from swapping a parameter.
        self._parameters: dict[int, tuple[Tensor, Weight]] = {}
        self._others: MutableMapping[Tensor, Weight] = WeakIdKeyDictionary()
        self._routes: dict[tuple[int, Region], int] = {}
        self._round = 0
        self._in_storage: dict[int, dict[int, Region]] = {}
        self.data_parallel: MutableMapping[nn.Module, tuple[int, ...]] = WeakIdKeyDictionary()
        """Each DistributedDataParallel, with its ranks."""
        self._models: MutableMapping[nn.Module, Model] = WeakIdKeyDictionary()
        self._kinds: Counter[str] = Counter()
        self.wrappers: set[str] = set()

    def __iter__(self) -> Iterator[tuple[Tensor, Weight]]:
        return iter([*self._parameters.values(), *self._others.items()])

    def known(self, tensor: Tensor) -> Weight | None:
        found = self._parameters.get(id(tensor))
        return found[1] if found else self._others.get(tensor)

    def describe(self, tensor: Tensor, *, is_held: bool = False) -> Weight:
        weight = self.known(tensor)
        if weight is None:
            weight = self._new(tensor, is_held)
            if weight.is_parameter:
                self._parameters[id(tensor)] = tensor, weight
            else:
                self._others[tensor] = weight
            self._writer.add(weight)
        return weight

    def route_to(self, leaf: Tensor) -> int:
        writer, local = self._writer, local_part(leaf)
        if self._round != writer.rounds:
            self._round, self._routes = writer.rounds, {}
        key = self.describe(leaf).number, writer.region(local)
        if key not in self._routes:
            route = self._routes[key] = writer.new_number()
            value = writer.values.keep(local) if has_values(local) else None
            writer.add(WeightRead(route, *key, value))
            writer.notes(local).gradient = None
            self._in_storage.setdefault(key[1].storage, {})[key[0]] = key[1]
        return self._routes[key]

    def overlapping(self, tensor: Tensor) -> list[Tensor]:
        """The weights that were read from the memory of `tensor`."""
        if tensor.layout is not torch.strided:
            return []
        read = self._in_storage.get(self._writer.notes(tensor).number)
        if not read:  # `weight.data = ...` has moved it, and no forward has read it since.
            return [tensor] if isinstance(tensor, nn.Parameter) and self.known(tensor) else []
        region = self._writer.region(tensor)
        numbers = {number for number, other in read.items() if other.overlaps(region)}
        return [leaf for leaf, weight in self if weight.number in numbers]

    def _new(self, tensor: Tensor, is_held: bool) -> Weight:
        is_parameter = isinstance(tensor, nn.Parameter)
        notes = self._writer.notes(local_part(tensor))
        name, root = self._find(tensor) if is_parameter or is_held else (None, None)
        weight = Weight(
            self._writer.new_number(),
            name or variable_name(tensor),
            None if root is None else self._model(root),
            is_parameter,
            notes.made_at,
            notes.drawn_at,
            is_dtensor=is_dtensor(tensor),
            tied_over=notes.tied_over,
        )
        for ddp, ranks in self.data_parallel.items():
            if any(tensor is each for each in ddp.parameters()):
                weight.ddp_over = ranks
        weight.sharded_over, weight.copied_over = declared_groups(tensor)
        return weight

    def _find(self, tensor: Tensor) -> tuple[str | None, nn.Module | None]:
        """Its first path, so that a tied one has one name, and the model that it is a path in."""
        tree, running = self._tree, running_module()
        current = [tree.root_of(running)] if running is not None and running in tree else []
        for is_last_try in (False, True):
            for root in all_root_modules() if is_last_try else [*current, *tree.roots]:
                for path, module in paths_in(root):
                    for name, each in module._parameters.items():
                        if each is tensor:
                            return f"{path}.{name}".lstrip("."), root
        return None, None

    def _model(self, root: nn.Module) -> Model:
        inner = [module for path, module in paths_in(root) if not path][-1]
        if inner not in self._models:
            kind = type(inner).__name__
            self._models[inner] = Model(kind, self._kinds[kind], variable_holding(root))
            self._kinds[kind] += 1
        return self._models[inner]


def largest_model_around(module: nn.Module) -> nn.Module:
    """A script may call the parts of its model one by one."""
    running = model_around(module)
    if next(running.parameters(), None) is None:
        return running
    holders = [x for x in all_root_modules() if any(each is running for each in x.modules())]
    return max([running, *holders], key=lambda each: len(list(each.modules())))


def declared_groups(tensor: Any) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The groups of ranks on which it is said to be sharded, and those on which it is copied."""
    sharded: list[tuple[int, ...]] = []
    copied: list[tuple[int, ...]] = []
    if is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is not None:
        for dim, placement in enumerate(tensor.placements):
            ranks = dist.get_process_group_ranks(tensor.device_mesh.get_group(dim))
            (copied if placement.is_replicate() else sharded).append(tuple(ranks))
    elif (typ := own_type(tensor)) and is_stated(tensor) and dist.is_initialized():
        for axis, kind in typ.certain().axes.items():
            ranks = sorted(ranks_along(axis, dist.get_rank(), dist.get_world_size()))
            if ranks and kind in (R, I, V):
                (sharded if kind is V else copied).append(tuple(ranks))
    return sharded, copied
