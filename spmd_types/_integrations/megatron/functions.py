"""A declaration for each of Megatron's autograd Functions, written as a user would write it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeAlias

from torch import Tensor

from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, Shard, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._core.mesh_axis import axis_label
from ..._core.tensor_type import EMPTY
from ..._torch.arguments import tensors_in
from .. import sdk
from ..sdk import rules
from ..transforms.checkpointing import as_replayed
from .package import megatron

Hook: TypeAlias = Callable[..., Any]
Typed: TypeAlias = rules.Typed

_parallel_state: Final = megatron.find("parallel_state")


def _mapping(name: str) -> Callable[[Hook], Hook]:
    return megatron.declares("tensor_parallel.mappings", name)


def _last(x: Typed) -> Shard:
    return Shard(x.ndim - 1)


def _shares(x: Typed, group: Any) -> PerMeshAxisSpmdType:
    """What a sum over `group` takes. Local checking sees a partial product as V."""
    typ, axis, scope = sdk.type_of(x) or EMPTY, sdk.axis_of_group(group), sdk.current_scope()
    parts = [part for part in typ.axes if part <= axis]
    is_told = any(typ.axes[a] is P or (a in typ.sharded and scope.is_global(a)) for a in parts)
    return P if is_told else V


def _as_varying(x: Typed, group: Any) -> Typed:
    """Equal values may be sent like any others, as long as their gradient is left as shares."""
    for part, kind in (sdk.type_of(x) or EMPTY).axes.items():
        if (
            kind is R
            and part <= sdk.axis_of_group(group)
            and not sdk.current_scope().is_global(part)
        ):
            x = rules.reinterpret(x, part, src=R, dst=V)
    return x


@_mapping("_CopyToModelParallelRegion")
def _copy(*, input_: Tensor, group: Any) -> Typed:
    return rules.convert(input_, group, src=I, dst=R)


@_mapping("_ReduceFromModelParallelRegion")
def _reduce(*, input_: Tensor, group: Any) -> Typed:
    axis = sdk.axis_of_group(group)
    if axis.size() > 1 and not input_.is_contiguous():
        raise refusal(
            Code.BAD_DECLARATION,
            f"`reduce_from_tensor_model_parallel_region` does not sum over `{axis_label(axis)}` "
            "a tensor that is not contiguous",
            notes=["Megatron reduces a contiguous copy, and returns the original"],
            help="pass it x.contiguous()",
            axis=axis,
        )
    return rules.all_reduce(input_, group, src=_shares(input_, group), dst=I)


@_mapping("_ScatterToModelParallelRegion")
def _scatter(*, input_: Tensor, group: Any) -> Typed:
    return rules.convert(input_, group, src=I, dst=_last(input_))


@_mapping("_GatherFromModelParallelRegion")
def _gather(*, input_: Tensor, group: Any) -> Typed:
    return rules.all_gather(input_, group, src=_last(input_), dst=I)


@_mapping("_ScatterToSequenceParallelRegion")
def _scatter_sequence(*, input_: Tensor, group: Any) -> Typed:
    return rules.convert(input_, group, src=I, dst=Shard(0))


@_mapping("_GatherFromSequenceParallelRegion")
def _gather_sequence(*, input_: Tensor, group: Any, tensor_parallel_output_grad: bool) -> Typed:
    return rules.all_gather(
        input_, group, src=Shard(0), dst=R if tensor_parallel_output_grad else I
    )


@_mapping("_ReduceScatterToSequenceParallelRegion")
def _reduce_scatter_sequence(*, input_: Tensor, group: Any) -> Typed:
    return rules.reduce_scatter(input_, group, src=_shares(input_, group), dst=Shard(0))


@_mapping("_AllGatherFromTensorParallelRegion")
def _all_gather(*, input_: Tensor, group: Any) -> Typed:
    return rules.all_gather(input_, group, src=_last(input_), dst=R)


@_mapping("_ReduceScatterToTensorParallelRegion")
def _reduce_scatter(*, input_: Tensor, group: Any) -> Typed:
    return rules.reduce_scatter(input_, group, src=_shares(input_, group), dst=_last(input_))


@_mapping("_AllToAll")
def _all_to_all(*, input: Tensor, group: Any) -> Typed:
    rows = Shard(0) if sdk.current_scope().is_global(sdk.axis_of_group(group)) else V
    return rules.all_to_all(_as_varying(input, group), group, src=rows, dst=rows)


@megatron.declares("transformer.moe.fused_a2a", "FusedDispatch", "FusedCombine")
@megatron.declares("transformer.moe.fused_a2a", "HybridEPDispatch", "HybridEPCombine")
def _exchange_tokens(result: Any, *, x: Tensor, group: Any = None, **others: Any) -> None:
    group = group or _parallel_state.get_expert_tensor_and_model_parallel_group()
    received = rules.all_to_all(_as_varying(x, group), group)
    rules.ignore(others)
    for output in tensors_in(result):
        sdk.assert_local_type_like(output, received)


def _affine(x: Typed, weight: Tensor, bias: Tensor | None) -> Typed:
    product = rules.einsum("...k,nk->...n", x, weight, linear_in=(0, 1))
    return product if bias is None else rules.einsum("...n,n->...n", product, bias)


@megatron.declares(
    "tensor_parallel.layers",
    "LinearWithGradAccumulationAndAsyncCommunication",
    "LinearWithFrozenWeight",
)
def _linear(
    *,
    input: Typed,
    weight: Tensor,
    bias: Tensor | None,
    allreduce_dgrad: bool,
    tp_group: Any,
    sequence_parallel: bool = False,
) -> Typed:
    if sequence_parallel:
        input = rules.all_gather(input, tp_group, src=Shard(0), dst=R)
    elif allreduce_dgrad:
        input = rules.convert(input, tp_group, src=I, dst=R)
    return _affine(input, weight, bias)


@megatron.declares("transformer.moe.moe_utils", "RouterGatingLinearFunction")
def _gate(*, inp: Tensor, weight: Tensor, bias: Tensor | None = None) -> Typed:
    return _affine(inp, weight, bias)


@megatron.declares("tensor_parallel.cross_entropy", "_VocabParallelCrossEntropy")
@megatron.declares("fusions.fused_cross_entropy", "_VocabParallelCrossEntropy")
def _cross_entropy(
    *,
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: Any = None,
) -> Typed:
    axis = sdk.axis_of_group(tp_group or _parallel_state.get_tensor_model_parallel_group())
    if label_smoothing > 0 and axis.size() > 1:
        raise refusal(
            Code.NEEDS_WHOLE_DIM,
            "`vocab_parallel_cross_entropy` smooths labels over only the part of the vocabulary "
            f"that this rank of `{axis_label(axis)}` holds",
            notes=["each rank gets another loss, and none is that of the whole vocabulary"],
            help="gather the logits, and call F.cross_entropy(..., label_smoothing=...)",
            axis=axis,
        )
    logits = rules.all_gather(vocab_parallel_logits, axis, src=_last(vocab_parallel_logits), dst=I)
    return rules.einsum("..._,...->...", logits, target)


@megatron.declares("transformer.moe.moe_utils", "MoEAuxLossAutoScaler")
@megatron.declares("transformer.multi_token_prediction", "MTPLossAutoScaler")
@megatron.declares("transformer.experimental_attention_variant.dsa", "DSAIndexerLossAutoScaler")
def _attach_loss(*, output: Tensor, **loss: Tensor) -> Typed:
    """Its backward seeds the loss with ones, and that is held to the loss's type."""
    rules.ignore(loss)
    return output


@megatron.declares("utils", "MakeViewlessTensor")
def _viewless(*, inp: Tensor) -> Typed:
    return inp


megatron.rule_for(
    "tensor_parallel.random", "CheckpointFunction", "CheckpointWithoutOutputFunction"
)(as_replayed)
megatron.rule_for(
    "pipeline_parallel.fine_grained_activation_offload",
    "FineGrainedOffloadingGroupCommitFunction",
    "FineGrainedOffloadingGroupStartFunction",
    "FineGrainedOffloadingBackwardRecordFunction",
)(sdk.as_identity)

_LOCAL: Final = {
    "fusions.fused_bias_gelu": ["GeLUFunction"],
    "fusions.fused_bias_geglu": [
        *("BiasGeGLUFunction", "GeGLUFunction"),
        *("WeightedQuickGeGLUFunction", "WeightedBiasQuickGeGLUFunction"),
    ],
    "fusions.fused_bias_swiglu": ["BiasSwiGLUFunction", "SwiGLUFunction", "WeightedSwiGLUFunction"],
    "fusions.fused_weighted_squared_relu": ["WeightedSquaredReLUFunction"],
    "fusions.fused_softmax": [
        "ScaledUpperTriangMaskedSoftmax",
        "ScaledMaskedSoftmax",
        "ScaledSoftmax",
    ],
    "fusions.fused_indices_converter": ["IndicesToMultihot"],
    "fusions.fused_mla_yarn_rope_apply": ["ApplyMLARotaryEmbQ", "ApplyMLARotaryEmbKV"],
    "transformer.moe.moe_utils": ["RandomSTE"],
}
for _module, _classes in _LOCAL.items():
    megatron.rule_for(_module, *_classes)(sdk.as_local)
