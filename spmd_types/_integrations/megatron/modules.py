"""Calls of Megatron's modules: typing their state, and choosing the mesh and mode they run in."""

from __future__ import annotations

import weakref
from typing import Any, Final

from torch import Tensor, nn

from ..._checker.events import ModuleCall, Observer
from ..._checker.loader import observe_every_run
from ..._checker.mode import unchecked
from ..._core.axis_types import R
from ..._core.tensor_type import Spec
from ..._runtime import memory
from ..._runtime.control import is_checking, local
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import Scope, current_scope, enter
from ..._torch.arguments import tensors_in
from ..._torch.patching import Undo, while_checking
from ..sdk import Original, assume
from .lookup import find
from .meshes import current_axes
from .parameters import declare_batch, declare_stage_input, declare_state

_LanguageModule: Final = find("models.common.language_module.language_module:LanguageModule")
_RotaryEmbedding: Final = find("models.common.embeddings.rotary_pos_embedding:RotaryEmbedding")
_MoELayer: Final = find("transformer.moe.moe_layer:MoELayer")

_seen: Final[weakref.WeakValueDictionary[int, nn.Module]] = weakref.WeakValueDictionary()
"""The modules whose state has been typed since checking began, by address."""


@while_checking.add
def _forget_modules_afterwards() -> Undo:
    return _seen.clear


class _ModuleObserver(Observer):
    def prepare_module(self, call: ModuleCall) -> None:
        is_news = id(call.module) not in _seen or isinstance(call.module, _LanguageModule)
        if is_news and is_checking(call.scope):
            _declare(call.scope, call.module, (call.args, call.kwargs))

    def after_module(self, call: ModuleCall) -> None:
        # It may have cached its angles before checking began.
        if isinstance(call.module, _RotaryEmbedding) and is_checking(call.scope):
            for angles in tensors_in(call.result):
                assume(angles, call.scope.mesh_axes, R, "taken to be replicated", loose=True)


observe_every_run(_ModuleObserver())


def _declare(scope: Scope, module: nn.Module, inputs: Any) -> None:
    if scope.mesh is None or (axes := current_axes()) is None:
        return
    if id(module) not in _seen:
        _seen.update({id(part): part for part in module.modules()})
        if any(map(_is_megatrons, module.modules())):
            declare_state(module, axes, scope.mesh)
    if isinstance(module, _LanguageModule):
        for tensor in tensors_in(inputs):
            if not tensor.is_floating_point():
                declare_batch(tensor, axes, scope.mesh)
        for tensor in tensors_in(getattr(getattr(module, "decoder", None), "input_tensor", None)):
            declare_stage_input(tensor, axes, scope.mesh, module.config.sequence_parallel)


def _is_megatrons(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("megatron.") for cls in type(module).__mro__)


def _on_expert_mesh(original: Original, *args: Any, **kwargs: Any) -> Any:
    scope, axes = current_scope(), current_axes()
    if scope.session is None or scope.mesh is None or axes is None:
        return original(*args, **kwargs)
    with enter(scope.replace(mesh=axes.expert_mesh(scope.mesh), local=True)):
        return original(*args, **kwargs)


def _on_dense_mesh(original: Original, *args: Any, **kwargs: Any) -> Any:
    scope, axes = current_scope(), current_axes()
    if scope.mesh is None or axes is None or "etp" not in scope.mesh.names:
        return original(*args, **kwargs)
    with enter(scope.replace(mesh=axes.dense_mesh())):
        return original(*args, **kwargs)


for _name in ("dispatch", "routed_experts_compute", "combine"):
    while_checking.wrap(_MoELayer, _name)(_on_expert_mesh)
for _name in (
    "MoEAllGatherTokenDispatcher",
    "MoEAlltoAllTokenDispatcher",
    "MoEFlexTokenDispatcher",
):
    while_checking.wrap(find(f"transformer.moe.token_dispatcher:{_name}"), "dispatch_preprocess")(
        _on_expert_mesh
    )
# A dispatcher calls these, to overlap the shared expert with its own communication.
for _name in ("pre_forward_comm", "linear_fc1_forward_and_act"):
    while_checking.wrap(find("transformer.moe.shared_experts:SharedExpertMLP"), _name)(
        _on_dense_mesh
    )


def _local_region(
    original: Original, module: Any, args: Any, kwargs: Any, sharding: Any = lambda spec: spec
) -> Any:
    """Run code that has no global meaning. `sharding` maps its input's spec to its output's."""
    scope = current_scope()
    if scope.local or not is_checking(scope):
        return original(module, *args, **kwargs)
    with unchecked(scope):
        first = tensors_in((args, kwargs))[0]
        typ = memory.type_of(first)
        spec = sharding((typ and typ.spec) or ((),) * first.ndim)
    with enter(scope.replace(local=True)):
        result = original(module, *args, **kwargs)
    output = result[0] if isinstance(result, tuple) else result
    with unchecked(scope):
        typ = memory.type_of(output)
        if isinstance(output, Tensor) and typ is not None and len(spec) == output.ndim:
            memory.stamp(output, typ.replace(spec=spec))
    return result


@while_checking.wrap(find("tensor_parallel.layers:VocabParallelEmbedding"), "forward")
def _embed(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The lookup subtracts an offset that depends on the rank."""

    def sharding(ids: Spec) -> Spec:
        if not module.reduce_scatter_embeddings:
            return (*ids, ())
        return ((*ids[1], axis_of_group(module.tp_group)), ids[0], *ids[2:], ())

    return _local_region(original, module, args, kwargs, sharding)


@while_checking.wrap(find("transformer.dot_product_attention:DotProductAttention"), "forward")
def _attend(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It folds the heads, which are sharded, into the batch."""
    return _local_region(original, module, args, kwargs, lambda query: query[:3])


@while_checking.wrap(find("transformer.attention:Attention"), "forward")
@while_checking.wrap(find("transformer.multi_latent_attention:MultiLatentAttention"), "forward")
def _project_and_attend(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A rank may hold one query group, or pick its part of one."""
    return _local_region(original, module, args, kwargs)


@while_checking.wrap(find("transformer.mlp:MLP"), "forward")
def _feed_forward(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A gated unit cuts each rank's shard in two."""
    if module.config.gated_linear_unit:
        return _local_region(original, module, args, kwargs)
    return original(module, *args, **kwargs)


@while_checking.wrap(_MoELayer, "forward")
def _route(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where a token goes depends on its values."""
    return _local_region(original, module, args, kwargs)


@while_checking.wrap(find("distributed.finalize_model_grads"), "_update_router_expert_bias")
@while_checking.wrap(find("distributed.finalize_model_grads"), "reset_model_temporary_tensors")
def _with_token_counts(original: Original, *args: Any, **kwargs: Any) -> Any:
    with local():
        return original(*args, **kwargs)
