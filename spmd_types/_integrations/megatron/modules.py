"""Calls of Megatron's modules: typing their state, and choosing the mesh and mode they run in."""

from __future__ import annotations

import weakref
from typing import Any, Final

from torch import Tensor, nn

from ..._core.axis_types import R
from ..._core.tensor_type import Spec
from ..._torch.arguments import tensors_in
from .. import sdk
from ..sdk import Original, Scope
from .meshes import current_axes
from .package import megatron
from .parameters import declare_batch, declare_stage_input, declare_state

_LanguageModule: Final = megatron.find_class(
    "models.common.language_module.language_module:LanguageModule"
)
_RotaryEmbedding: Final = megatron.find_class(
    "models.common.embeddings.rotary_pos_embedding:RotaryEmbedding"
)
_MOE_LAYER: Final = "transformer.moe.moe_layer:MoELayer"

_seen: Final[weakref.WeakValueDictionary[int, nn.Module]] = weakref.WeakValueDictionary()
"""The modules whose state has been typed since checking began, by address."""
megatron.after_checking(_seen.clear)


class _ModuleObserver(sdk.Observer):
    def prepare_module(self, call: sdk.ModuleCall) -> None:
        is_news = id(call.module) not in _seen or isinstance(call.module, _LanguageModule)
        if is_news and sdk.is_checking(call.scope):
            _declare(call.scope, call.module, (call.args, call.kwargs))

    def after_module(self, call: sdk.ModuleCall) -> None:
        # It may have cached its angles before checking began.
        if isinstance(call.module, _RotaryEmbedding) and sdk.is_checking(call.scope):
            for angles in tensors_in(call.result):
                sdk.assume(angles, call.scope.mesh_axes, R, "taken to be replicated", loose=True)


megatron.observe(_ModuleObserver())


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


@megatron.patch(_MOE_LAYER, "dispatch", "routed_experts_compute", "combine")
def _on_expert_mesh(original: Original, *args: Any, **kwargs: Any) -> Any:
    scope, axes = sdk.current_scope(), current_axes()
    if scope.session is None or scope.mesh is None or axes is None:
        return original(*args, **kwargs)
    with sdk.enter(scope.replace(mesh=axes.expert_mesh(scope.mesh), local=True)):
        return original(*args, **kwargs)


for _kind in ("AllGather", "AlltoAll", "Flex"):
    _dispatcher = f"transformer.moe.token_dispatcher:MoE{_kind}TokenDispatcher"
    megatron.patch(_dispatcher, "dispatch_preprocess")(_on_expert_mesh)


@megatron.patch(
    "transformer.moe.shared_experts:SharedExpertMLP",
    "pre_forward_comm",
    "linear_fc1_forward_and_act",
)
def _on_dense_mesh(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A dispatcher calls these, to overlap the shared expert with its own communication."""
    scope, axes = sdk.current_scope(), current_axes()
    if scope.mesh is None or axes is None or "etp" not in scope.mesh.names:
        return original(*args, **kwargs)
    with sdk.enter(scope.replace(mesh=axes.dense_mesh())):
        return original(*args, **kwargs)


def _local_region(
    original: Original, module: Any, args: Any, kwargs: Any, sharding: Any = lambda spec: spec
) -> Any:
    """Run code that has no global meaning. `sharding` maps its input's spec to its output's."""
    scope = sdk.current_scope()
    if scope.local or not sdk.is_checking(scope):
        return original(module, *args, **kwargs)
    with sdk.unchecked(scope):
        first = tensors_in((args, kwargs))[0]
        typ = sdk.type_of(first)
        spec = sharding((typ and typ.spec) or ((),) * first.ndim)
    with sdk.enter(scope.replace(local=True)):
        result = original(module, *args, **kwargs)
    output = result[0] if isinstance(result, tuple) else result
    with sdk.unchecked(scope):
        typ = sdk.type_of(output)
        if isinstance(output, Tensor) and typ is not None and len(spec) == output.ndim:
            sdk.stamp(output, typ.replace(spec=spec))
    return result


@megatron.patch("tensor_parallel.layers:VocabParallelEmbedding", "forward")
def _embed(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The lookup subtracts an offset that depends on the rank."""

    def sharding(ids: Spec) -> Spec:
        if not module.reduce_scatter_embeddings:
            return (*ids, ())
        return ((*ids[1], sdk.axis_of_group(module.tp_group)), ids[0], *ids[2:], ())

    return _local_region(original, module, args, kwargs, sharding)


@megatron.patch("transformer.dot_product_attention:DotProductAttention", "forward")
def _attend(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It folds the heads, which are sharded, into the batch."""
    return _local_region(original, module, args, kwargs, lambda query: query[:3])


@megatron.patch("transformer.attention:Attention", "forward")
@megatron.patch("transformer.multi_latent_attention:MultiLatentAttention", "forward")
def _project_and_attend(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A rank may hold one query group, or pick its part of one."""
    return _local_region(original, module, args, kwargs)


@megatron.patch("transformer.mlp:MLP", "forward")
def _feed_forward(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A gated unit cuts each rank's shard in two."""
    if module.config.gated_linear_unit:
        return _local_region(original, module, args, kwargs)
    return original(module, *args, **kwargs)


@megatron.patch(_MOE_LAYER, "forward")
def _route(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where a token goes depends on its values."""
    return _local_region(original, module, args, kwargs)


@megatron.patch(
    "distributed.finalize_model_grads",
    "_update_router_expert_bias",
    "reset_model_temporary_tensors",
)
def _with_token_counts(original: Original, *args: Any, **kwargs: Any) -> Any:
    scope = sdk.current_scope()
    if not sdk.is_checking(scope):
        return original(*args, **kwargs)
    with sdk.enter(scope.replace(local=True)):
        return original(*args, **kwargs)
