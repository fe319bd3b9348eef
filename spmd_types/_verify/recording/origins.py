"""Following random draws, buffers and frozen parameters to the ops that take gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final

from torch import Tensor, nn

from ..._checker.modules import ModuleTree, paths_in
from ..._runtime.tags import is_dtensor
from ..._torch.c10d import ParsedCall
from ..._torch.frames import own_code_location
from ..._torch.private import in_backward
from ..tape import DrawEntry, StateEntry
from .kernels import Traits
from .writer import TapeWriter, has_values, is_whole_storage, local_part

_LARGEST_DRAW_KEPT: Final = 1 << 22
_SELECTING: Final = ("index", "index_select", "gather")


class Origins:
    def __init__(self, writer: TapeWriter, tree: ModuleTree, *, keeps_draws: bool) -> None:
        self._writer, self._tree = writer, tree
        self._largest_draw_kept = _LARGEST_DRAW_KEPT if keeps_draws else 0
        self._state: dict[tuple[int, str], int] = {}
        self._state_origins: set[int] = set()
        self._buffer_origins: set[int] = set()
        self._last_seen: dict[int, tuple[int, int]] = {}

    def read_by(
        self, traits: Traits, named: Mapping[str, Any], tensors: Sequence[Tensor]
    ) -> frozenset[int]:
        if "batch_norm" in traits.name and named.get("training", "update" in traits.name):
            statistics = (named.get("running_mean"), named.get("running_var"))
            tensors = [x for x in tensors if all(x is not y for y in statistics)]
        found: frozenset[int] = frozenset()
        for tensor in tensors:
            notes = self._writer.notes(tensor)
            origins = notes.origins if notes.state is None else notes.origins | {notes.state}
            # Ranks may draw alike, and each take its own part.
            is_part = not is_whole_storage(tensor) or (
                traits.name in _SELECTING and tensor is named["self"]
            )
            found |= origins & self._state_origins if is_part else origins
        return found

    def after_op(
        self,
        traits: Traits,
        named: Mapping[str, Any],
        read: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        if in_backward():
            return
        writer = self._writer
        origins = self.read_by(traits, named, read)
        is_draw = traits.is_random and "attention" not in traits.name
        if is_draw and outputs and not isinstance(outputs[0], nn.Parameter):
            drawn = outputs[0]
            value = writer.values.keep(drawn, digest_only=drawn.numel() > self._largest_draw_kept)
            draw = DrawEntry(writer.new_number(), traits.family, value, own_code_location())
            writer.add(draw)
            origins |= {draw.origin}
        for notes in map(writer.notes, outputs):
            notes.origins = origins | (notes.origins & self._state_origins)
            notes.writes += 1
            if self._state:
                notes.written_at = own_code_location()

    def after_flowing_op(
        self,
        traits: Traits,
        named: Mapping[str, Any],
        read: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """State may reach the loss through a choice alone, as a router's bias does."""
        if self._buffer_origins and (found := self.read_by(traits, named, read)):
            for notes in map(self._writer.notes, outputs):
                notes.origins |= found & self._buffer_origins

    def after_collective(self, call: ParsedCall) -> None:
        """Whatever comes out of one is no longer this rank's alone."""
        for notes in map(self._writer.notes, call.outputs):
            notes.origins = frozenset()
            notes.writes += 1

    def look_at_state(self, *, before_update: bool) -> None:
        writer = self._writer
        for root in self._tree.roots:
            for path, module in paths_in(root):
                for name, tensor in (*module._buffers.items(), *module._parameters.items()):
                    if tensor is None or not _is_state(tensor):
                        continue
                    full, local = f"{path}.{name}".lstrip("."), local_part(tensor)
                    origin = self._state.setdefault((id(module), name), writer.new_number())
                    self._state_origins.add(origin)
                    if name in module._buffers:
                        self._buffer_origins.add(origin)
                    notes = writer.notes(local)
                    notes.state = origin
                    if self._last_seen.get(origin) != (notes.number, notes.writes):
                        self._last_seen[origin] = notes.number, notes.writes
                        value = writer.values.keep(local, digest_only=True)
                        moment = writer.rounds, before_update
                        is_parameter = isinstance(tensor, nn.Parameter)
                        writer.add(
                            StateEntry(origin, full, is_parameter, value, moment, notes.written_at)
                        )


def _is_state(tensor: Any) -> bool:
    is_sharded = is_dtensor(tensor) and not all(each.is_replicate() for each in tensor.placements)
    return not (tensor.requires_grad or is_sharded) and has_values(local_part(tensor))
