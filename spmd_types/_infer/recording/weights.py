"""The leaves that are trained: their names, and when a forward reads them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..._checker.modules import ModuleTree, paths_in
from ..._runtime.naming import all_root_modules, variable_holding, variable_name
from ..._runtime.tags import is_dtensor
from ..._verify.recording.weights import declared_groups
from ..._verify.recording.writer import local_part
from ..trace import Group, Shard, Weight, WeightRead
from .writer import TraceWriter


class Weights:
    def __init__(self, writer: TraceWriter, tree: ModuleTree) -> None:
        self._writer, self._tree = writer, tree
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # A weak reference would stop `Module.to` from swapping a parameter.
        self._numbers: dict[int, tuple[Tensor, int]] = {}
        self._paths: dict[int, tuple[Tensor, str]] = {}
        self._copied_over: dict[str, list[Group]] = {}
        self._names: dict[tuple[nn.Module, str], str] = {}
        self._taken: set[str] = set()
        self._in_ddp: set[str] = set()
        self._unplaced: set[int] = set()
        self._read: dict[int, tuple[int, int]] = {}

    def known(self, tensor: Tensor) -> int | None:
        return self._numbers.get(id(tensor), (None, None))[1]

    def note_placements(self, model: nn.Module) -> None:
        """FSDP's forward reads a plain tensor in place of each DTensor."""
        self._learn([model])
        for each in filter(is_dtensor, model.parameters()):
            name, local = self._paths[id(each)][1], local_part(each)
            sharded, self._copied_over[name] = declared_groups(each)
            if sharded and not (local.is_meta or self._writer.has_trained):
                is_drawn_alike = self._writer.notes(local).was_drawn_by_dtensor
                alike = [*sharded, *(self._copied_over[name] if is_drawn_alike else ())]
                self._writer.add(Shard(name, self._writer.span(local), alike))

    def note_reads(self, tensors: Iterable[Tensor]) -> None:
        for each in tensors:
            if each.requires_grad:
                base = each._base
                owner = base if base is not None and base.requires_grad else each
                if owner.is_leaf:
                    self._note_read(owner)

    def _note_read(self, leaf: Tensor) -> None:
        is_weight = isinstance(leaf, nn.Parameter) or any(leaf is x for x in self._held())
        if not is_weight or local_part(leaf).is_meta:
            return
        notes, weights = self._writer.notes(local_part(leaf)), self._writer.trace.weights
        if self._read.get(id(leaf)) == (notes.number, notes.writes):
            return
        self._read[id(leaf)] = notes.number, notes.writes
        _, number = self._numbers.setdefault(id(leaf), (leaf, len(weights)))
        if number == len(weights) or not self._writer.has_trained:
            weights[number : number + 1] = [self._describe(leaf)]
            if id(leaf) not in self._paths and not hasattr(leaf, "_param_infos"):
                self._unplaced.add(number)
        self._writer.add(WeightRead(number, self._writer.span(leaf)))

    def _held(self) -> Iterator[Tensor]:
        return (x for each in self.optimizers for g in each.param_groups for x in g["params"])

    def _describe(self, leaf: Any) -> Weight:
        parts = getattr(leaf, "_param_infos", ())  # Those of FSDP1's flat parameter.
        notes = (self._writer.notes if parts else self._writer.origin)(local_part(leaf))
        inside = [
            (self._tree.path_of(x.module), x.param_name) for x in parts if x.module in self._tree
        ]
        names = [".".join(filter(None, each)) for each in inside] or [
            self.path_of(leaf) or variable_name(leaf) or f"parameter #{len(self._numbers)}"
        ]
        shape = tuple(local_part(leaf).shape)
        sharded, copied = declared_groups(leaf)
        copied += self._copied_over.get(names[0], ())
        origin = notes.made_at, notes.is_random, notes.is_tied
        return Weight(names, shape, *origin, sharded, copied, names[0] in self._in_ddp)

    def name_again(self, leaf: Tensor, number: int) -> None:
        """A search of the heap is slow, and so is left for a weight that has a gradient."""
        if number in self._unplaced:
            self._unplaced.remove(number)
            if self.path_of(leaf) is None:
                self._learn(x for x in all_root_modules() if any(leaf is p for p in x.parameters()))
            if (path := self.path_of(leaf)) is not None:
                self._writer.trace.weights[number].names = [path]

    def path_of(self, tensor: Tensor) -> str | None:
        if id(tensor) not in self._paths:
            self._learn(self._tree.roots)
        return self._paths.get(id(tensor), (None, None))[1]

    def _learn(self, roots: Iterable[nn.Module]) -> None:
        for root in roots:
            places = [
                ((module, name), f"{path}.{name}".lstrip("."), each)
                for path, module in paths_in(root)
                for name, each in module._parameters.items()
                if each is not None
            ]
            if new := {key: path for key, path, _ in places[::-1] if key not in self._names}:
                prefix = self._prefix_for(root, new.values())
                self._names.update({key: prefix + path for key, path in new.items()})
                self._taken.update(prefix + path for path in new.values())
            for key, _, each in places:
                self._paths.setdefault(id(each), (each, self._names[key]))
            wrappers = (x for x in root.modules() if isinstance(x, DistributedDataParallel))
            for each in (p for x in wrappers for p in x.parameters()) if new else ():
                self._in_ddp.add(self._paths[id(each)][1])

    def _prefix_for(self, root: nn.Module, paths: Collection[str]) -> str:
        """A second model with the first one's names, as in a GAN, goes by its variable too."""
        if self._taken.isdisjoint(paths):
            return ""
        label = variable_holding(root) or type(root).__name__
        prefixes = (f"{label}#{n}." if n > 1 else f"{label}." for n in itertools.count(1))
        return next(x for x in prefixes if self._taken.isdisjoint(x + path for path in paths))
