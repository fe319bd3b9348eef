"""A declaration for each of Megatron's autograd Functions, written as a user would write it."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

from torch import Tensor

from ..._checker.autograd.function_call import FunctionCall
from ..._checker.autograd.function_rules import as_identity, as_local, by_hook, rule_for
from ..._core.axis_types import I, P, PerMeshAxisSpmdType, R, Shard, V
from ..._core.diagnostics.codes import Code
from ..._core.diagnostics.errors import refusal
from ..._core.mesh_axis import axis_label
from ..._core.tensor_type import EMPTY
from ..._runtime import memory
from ..._runtime.annotations.tensors import assert_local_type_like
from ..._runtime.functions import rules as rules
from ..._runtime.functions.rules import Typed
from ..._runtime.mesh.axes import axis_of_group
from ..._runtime.scope import current_scope
from ..._torch.arguments import tensors_in
from ..transforms.checkpointing import as_replayed
from .meshes import parallel_state

Hook: TypeAlias = Callable[..., Any]


def _in(module: str, *classes: str) -> list[str]:
    return [f"megatron.core.{module}.{name}" for name in classes]


def _declares(module: str, *classes: str) -> Callable[[Hook], Hook]:
    """Have the decorated function serve as the `spmd_typecheck` of these classes."""

    def register(hook: Hook) -> Hook:
        @rule_for(*_in(module, *classes))
        def rule(call: FunctionCall) -> Any:
            name, forward = call.cls.__name__, call.cls.forward
            return by_hook(
                call, SimpleNamespace(__name__=name, forward=forward, spmd_typecheck=hook)
            )

        return hook

    return register


def _mapping(name: str) -> Callable[[Hook], Hook]:
    return _declares("tensor_parallel.mappings", name)


def _last(x: Typed) -> Shard:
    return Shard(x.ndim - 1)


def _shares(x: Typed, group: Any) -> PerMeshAxisSpmdType:
    """What a sum over `group` takes. Local checking sees a partial product as V."""
    typ, axis, scope = memory.type_of(x) or EMPTY, axis_of_group(group), current_scope()
    parts = [part for part in typ.axes if part <= axis]
    is_told = any(typ.axes[a] is P or (a in typ.sharded and scope.is_global(a)) for a in parts)
    return P if is_told else V


def _as_varying(x: Typed, group: Any) -> Typed:
    """Equal values may be sent like any others, as long as their gradient is left as shares."""
    for part, kind in (memory.type_of(x) or EMPTY).axes.items():
        if kind is R and part <= axis_of_group(group) and not current_scope().is_global(part):
            x = rules.reinterpret(x, part, src=R, dst=V)
    return x


@_mapping("_CopyToModelParallelRegion")
def _copy(*, input_: Tensor, group: Any) -> Typed:
    return rules.convert(input_, group, src=I, dst=R)


@_mapping("_ReduceFromModelParallelRegion")
def _reduce(*, input_: Tensor, group: Any) -> Typed:
    axis = axis_of_group(group)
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
    rows = Shard(0) if current_scope().is_global(axis_of_group(group)) else V
    return rules.all_to_all(_as_varying(input, group), group, src=rows, dst=rows)


@_declares("transformer.moe.fused_a2a", "FusedDispatch", "FusedCombine")
@_declares("transformer.moe.fused_a2a", "HybridEPDispatch", "HybridEPCombine")
def _exchange_tokens(result: Any, *, x: Tensor, group: Any = None, **others: Any) -> None:
    group = group or parallel_state.get_expert_tensor_and_model_parallel_group()
    received = rules.all_to_all(_as_varying(x, group), group)
    rules.ignore(others)
    for output in tensors_in(result):
        assert_local_type_like(output, received)


def _affine(x: Typed, weight: Tensor, bias: Tensor | None) -> Typed:
    product = rules.einsum("...k,nk->...n", x, weight, linear_in=(0, 1))
    return product if bias is None else rules.einsum("...n,n->...n", product, bias)


@_declares(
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


@_declares("transformer.moe.moe_utils", "RouterGatingLinearFunction")
def _gate(*, inp: Tensor, weight: Tensor, bias: Tensor | None = None) -> Typed:
    return _affine(inp, weight, bias)


@_declares("tensor_parallel.cross_entropy", "_VocabParallelCrossEntropy")
@_declares("fusions.fused_cross_entropy", "_VocabParallelCrossEntropy")
def _cross_entropy(
    *,
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: Any = None,
) -> Typed:
    axis = axis_of_group(tp_group or parallel_state.get_tensor_model_parallel_group())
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


@_declares("transformer.moe.moe_utils", "MoEAuxLossAutoScaler")
@_declares("transformer.multi_token_prediction", "MTPLossAutoScaler")
@_declares("transformer.experimental_attention_variant.dsa", "DSAIndexerLossAutoScaler")
def _attach_loss(*, output: Tensor, **loss: Tensor) -> Typed:
    """Its backward seeds the loss with ones, and that is held to the loss's type."""
    rules.ignore(loss)
    return output


@_declares("utils", "MakeViewlessTensor")
def _viewless(*, inp: Tensor) -> Typed:
    return inp


rule_for(*_in("tensor_parallel.random", "CheckpointFunction", "CheckpointWithoutOutputFunction"))(
    as_replayed
)
rule_for(
    *_in(
        "pipeline_parallel.fine_grained_activation_offload",
        "FineGrainedOffloadingGroupCommitFunction",
        "FineGrainedOffloadingGroupStartFunction",
        "FineGrainedOffloadingBackwardRecordFunction",
    )
)(as_identity)
rule_for(
    *_in("fusions.fused_bias_gelu", "GeLUFunction"),
    *_in("fusions.fused_bias_geglu", "BiasGeGLUFunction", "GeGLUFunction"),
    *_in(
        "fusions.fused_bias_geglu", "WeightedQuickGeGLUFunction", "WeightedBiasQuickGeGLUFunction"
    ),
    *_in("fusions.fused_bias_swiglu", "BiasSwiGLUFunction", "SwiGLUFunction"),
    *_in("fusions.fused_bias_swiglu", "WeightedSwiGLUFunction"),
    *_in("fusions.fused_weighted_squared_relu", "WeightedSquaredReLUFunction"),
    *_in("fusions.fused_softmax", "ScaledUpperTriangMaskedSoftmax", "ScaledMaskedSoftmax"),
    *_in("fusions.fused_softmax", "ScaledSoftmax"),
    *_in("fusions.fused_indices_converter", "IndicesToMultihot"),
    *_in("fusions.fused_mla_yarn_rope_apply", "ApplyMLARotaryEmbQ", "ApplyMLARotaryEmbKV"),
    *_in("transformer.moe.moe_utils", "RandomSTE"),
)(as_local)
