"""Two ways to run every rank of a mesh in one process."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ..._core.mesh_axis import MeshAxis
from ..._core.tensor_type import TensorType
from ..._runtime.memory import type_of
from ..._runtime.mesh.axes import normalize_axis
from ..._runtime.mesh.current import set_current_mesh
from ..._runtime.mesh.fake import fake_process_group
from ..._torch.arguments import tensors_in
from ..._torch.patching import Patches
from ..assembly import places
from .report import RuleCheckError

Pieces: TypeAlias = Mapping[str, Sequence[torch.Tensor]]
"""For each tensor argument, what each rank holds."""
Output: TypeAlias = tuple[TensorType | None, list[torch.Tensor]]
Program: TypeAlias = Callable[[Mapping[str, torch.Tensor]], Any]


class Ranks:
    """Ranks that are ordinary calls, one after another, and so cannot communicate."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.count = stride = math.prod(sizes.values())
        self.named_axes = {}
        for name, size in sizes.items():
            stride //= size
            self.named_axes[name] = MeshAxis.of(size, stride)
        self.axes = [axis for axis in self.named_axes.values() if axis.size() > 1]
        self.groups: dict[str, dist.ProcessGroup] = {}

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with set_current_mesh(self.named_axes):
            yield

    def run(self, program: Program, pieces: Pieces) -> list[Output]:
        results = []
        for rank in range(self.count):
            with torch.random.fork_rng(devices=[]):  # Generators are taken to be in step.
                result = program({name: held[rank] for name, held in pieces.items()})
            results.append(list(tensors_in(result)))
        types = [[type_of(x) for x in result] for result in results]
        if any(other != types[0] for other in types):
            raise RuleCheckError("the ranks' outputs differ in number or in type")
        return [(typ, [x[at].detach() for x in results]) for at, typ in enumerate(types[0])]


class LocalTensorRanks(Ranks):
    """Ranks that run in step under `LocalTensorMode`, whose collectives really move data."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__(sizes)
        self._local = importlib.import_module("torch.distributed._local_tensor")  # It is slow.
        self._patches = Patches()
        self._patches.replace(dist, "get_rank", lambda _: self._get_rank)

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with fake_process_group(0, self.count):
            shape, names = tuple(self.sizes.values()), tuple(self.sizes)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
            self.groups = {name: mesh.get_group(name) for name in names}
            with set_current_mesh(mesh):
                yield

    def run(self, program: Program, pieces: Pieces) -> list[Output]:
        with (
            torch.random.fork_rng(devices=[]),
            self._local.LocalTensorMode(self.count),
            self._patches.applied(),
        ):
            local = {
                n: self._local.LocalTensor(dict(enumerate(held))) for n, held in pieces.items()
            }
            outputs = [(type_of(x), _waited(x)) for x in tensors_in(program(local))]
        return [(typ, self._held(x)) for typ, x in outputs]

    def _held(self, tensor: Any) -> list[torch.Tensor]:
        if isinstance(tensor, self._local.LocalTensor):
            return [tensor._local_tensors[rank].detach() for rank in range(self.count)]
        return [tensor.detach()] * self.count

    def _get_rank(self, group: Any = None) -> Any:
        axis = None if group is None else normalize_axis(group)
        if axis is not None and axis.size() == 1:
            return 0
        if axis is not None and axis not in self.axes:
            raise RuleCheckError(
                f"the kernel asks for its rank in {axis!r}, which is not an axis of the mesh"
            )
        positions = {
            rank: rank if axis is None else place[self.axes.index(axis)]
            for rank, place in enumerate(places(self.axes))
        }
        return torch.SymInt(self._local.LocalIntNode(positions)) if self.count > 1 else 0


def _waited(tensor: Any) -> Any:
    return tensor.trigger_wait() if hasattr(type(tensor), "trigger_wait") else tensor
