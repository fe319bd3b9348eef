"""Losses. Summed over a sharded batch they are P; their mean is refused."""

from __future__ import annotations

from collections.abc import Mapping

from .._core.rules.sharding import DimMap, Labels, Whole
from .labels import MEAN, WHOLE, Labeller, Rule, broadcast, padded, reduced, relate
from .op import BoundCall, rows

_MEAN_LOSS = Whole(
    MEAN.why,
    help='pass reduction="sum", which gives P, and divide by the count over all ranks',
)
_CLASSES = Whole(
    "the loss of each sample needs the scores of all classes",
    help="gather the scores first, or compute a vocabulary-parallel loss under spmd.local()",
)


def _reduction(call: BoundCall) -> str:
    if call["size_average"] is None and call["reduce"] is None:
        return str(call.get("reduction", "mean"))
    if not call.get("reduce", True):
        return "none"
    return "mean" if call.get("size_average", True) else "sum"


def _loss(call: BoundCall, inputs: Mapping[str, Labeller], samples: int) -> DimMap | None:
    """The losses of the samples have the dims labelled 0 to `samples`."""
    reduction = _reduction(call)
    if reduction == "none":
        return relate(call, inputs, range(samples))
    return reduced(call, inputs, samples, None, None if reduction == "sum" else _MEAN_LOSS)


def _of_elements(call: BoundCall) -> DimMap | None:
    inputs, dims = broadcast(call)
    return _loss(call, inputs, len(dims))


def _of_classes(call: BoundCall) -> DimMap | None:
    ndim = call["input"].ndim
    scores: Labels = [0, _CLASSES, *range(1, ndim - 1)] if ndim > 1 else [_CLASSES]
    target = scores if call["target"].ndim == ndim else range(ndim - 1)
    return _loss(call, {"input": scores, "target": target}, ndim - 1)


def _of_hidden_states(call: BoundCall) -> DimMap | None:
    """A linear layer and a cross entropy in one call."""
    batch = range(call["input"].ndim - 1)
    inputs = {"input": padded(batch), "target": padded(batch)}
    if _reduction(call) == "none":
        return relate(call, inputs, padded(batch))
    return _loss(call, inputs, len(batch))


def _gaussian(call: BoundCall) -> DimMap | None:
    """`var` may lack the last dim, where other arguments would lack the first."""
    shape = call["input"].shape
    if getattr(call["var"], "shape", None) != shape[:-1]:
        return _of_elements(call)
    inputs, dims = broadcast(call, "input target")
    return _loss(call, {**inputs, "var": dims[:-1]}, len(dims))


def _ctc(call: BoundCall) -> DimMap | None:
    if call["log_probs"].ndim < 3 or call["targets"].ndim < 2:
        return None
    inputs: dict[str, Labels] = {"log_probs": [WHOLE, 0, _CLASSES], "targets": [0, WHOLE]}
    return _loss(call, {**inputs, "input_lengths": [0], "target_lengths": [0]}, 1)


def _of_vectors(params: str) -> Rule:
    """A loss for each vector in the last dim of `params`."""

    def rule(call: BoundCall) -> DimMap | None:
        tensors = call.tensors(params.split())
        if len({tensor.shape for tensor in tensors}) > 1:
            return None
        samples = max(tensors[0].ndim - 1, 0)
        vectors = [*range(samples), WHOLE][: tensors[0].ndim]
        inputs = {"target": range(samples), **dict.fromkeys(params.split(), vectors)}
        return _loss(call, inputs, samples)

    return rule


def _linear_in_class_loss(call: BoundCall) -> str:
    """The mean over class indices is weighted, so it also divides by the weights."""
    probabilities = call["target"] is not None and call["target"].is_floating_point()
    groups = ["input"] * (call.op.name == "F.nll_loss") + ["target"] * probabilities
    if call["weight"] is not None and (probabilities or _reduction(call) != "mean"):
        groups.append("weight")
    return " | ".join(groups)


def _functional(names: str) -> str:
    """The functions of the same names in `torch` and `aten` number their reductions."""
    return " ".join(f"F.{name}" for name in names.split())


_OF_ELEMENTS = """
    mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div
    poisson_nll_loss hinge_embedding_loss margin_ranking_loss
"""
_TRIPLET = "anchor positive negative"

ROWS = [
    *rows(_functional(_OF_ELEMENTS), "input target", dims=_of_elements),
    *rows(
        "F.cross_entropy F.nll_loss", "input target weight", _linear_in_class_loss, dims=_of_classes
    ),
    *rows(
        "F.linear_cross_entropy",
        "input linear_weight target",
        _linear_in_class_loss,
        dims=_of_hidden_states,
    ),
    *rows(
        "F.binary_cross_entropy F.binary_cross_entropy_with_logits",
        "input target weight",
        "weight",
        dims=_of_elements,
    ),
    *rows("F.multi_margin_loss", "input target", "weight", dims=_of_vectors("input")),
    *rows(
        "F.multilabel_margin_loss F.multilabel_soft_margin_loss",
        "input target",
        "weight",
        dims=_of_vectors("input target"),
    ),
    *rows("F.cosine_embedding_loss", "input1 input2 target", dims=_of_vectors("input1 input2")),
    *rows("F.gaussian_nll_loss", "input target var", dims=_gaussian),
    *rows("F.ctc_loss", "log_probs targets input_lengths target_lengths", dims=_ctc),
    *rows("F.triplet_margin_loss", _TRIPLET, dims=_of_vectors(_TRIPLET)),
]
