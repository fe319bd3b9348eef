"""The tensor operations whose effect on types is plain from their name."""

from __future__ import annotations

from typing import Final, NamedTuple

from ..._core.rules.axis import LinearGroups


class KnownOp(NamedTuple):
    operands: tuple[str, ...] | None
    """The leading parameters, which hold values. None if any argument may."""
    linear: LinearGroups = ()
    aliases: bool = False
    """Whether the result may share memory with the first operand."""
    contracts: bool = False
    """Whether it sums over a dim. Then V gives V in local mode, and may give P in global mode."""


def _groups(*groups: tuple[int, ...]) -> LinearGroups:
    return tuple(map(frozenset, groups))


NONLINEAR: Final = KnownOp(None)
VIEW: Final = KnownOp(("input",), _groups((0,)), aliases=True)
JOIN: Final = KnownOp(("tensors",))
"""Jointly linear in the items of its first argument."""

_FAMILIES: Final = {
    """abs acos asin atan ceil celu clamp clamp_max clamp_min clip cos cosh elu erf exp exp2 expm1
    floor floor_divide fmod gelu glu hardsigmoid hardswish hardtanh layer_norm leaky_relu log log10
    log1p log2 log_softmax logit logsigmoid maximum minimum mish normalize pow reciprocal relu relu6
    remainder rms_norm round rsqrt selu sigmoid sign silu sin sinh softmax softplus sqrt square tan
    tanh trunc group_norm eq ne lt le gt ge""": NONLINEAR,
    """amax amin argmax argmin argsort binary_cross_entropy binary_cross_entropy_with_logits
    cross_entropy huber_loss l1_loss logsumexp max median min mse_loss norm prod smooth_l1_loss sort
    std topk var vector_norm scaled_dot_product_attention""": KnownOp(None, contracts=True),
    """bfloat16 contiguous cpu cuda detach double expand expand_as flatten float half movedim
    permute ravel requires_grad reshape reshape_as squeeze t to transpose type_as unflatten
    unsqueeze view view_as wait_tensor""": VIEW,
    "clone flip neg negative repeat tile": KnownOp(("input",), _groups((0,))),
    "sum mean": KnownOp(("input",), _groups((0,)), contracts=True),
    "add sub subtract": KnownOp(("input", "other"), _groups((0, 1))),
    "mul multiply": KnownOp(("input", "other"), _groups((0,), (1,))),
    "div divide true_divide": KnownOp(("input", "other"), _groups((0,))),
    "matmul mm bmm mv dot": KnownOp(("input", "other"), _groups((0,), (1,)), contracts=True),
    "linear": KnownOp(("input", "weight", "bias"), _groups((0, 2), (1, 2)), contracts=True),
    "masked_fill": KnownOp(("input", "mask", "value"), _groups((0, 2))),
    "where": KnownOp(("condition", "input", "other"), _groups((1, 2))),
    "cat concat concatenate stack": JOIN,
}
OPS: Final = {name: op for names, op in _FAMILIES.items() for name in names.split()}
OP_MODULES: Final = (
    "torch",
    "torch.nn.functional",
    "torch.special",
    "torch.linalg",
    "torch.Tensor",
)

NONLINEAR_LAYERS: Final = frozenset(
    f"torch.nn.{name}"
    for name in """CELU CrossEntropyLoss ELU GELU GLU GroupNorm LayerNorm LeakyReLU LogSoftmax
    MSELoss Mish RMSNorm ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Tanh""".split()  # noqa: SIM905
)
VIEW_ATTRIBUTES: Final = ("T", "mT", "data")
_HARMLESS_METHODS: Final = frozenset(
    """chunk debug dim element_size error format get_group get_local_rank info is_contiguous item
    join mark_dirty mark_non_differentiable narrow ndimension new_empty new_full new_ones new_zeros
    numel rank save_for_backward select set_materialize_grads size split stride tolist unbind wait
    warning""".split()  # noqa: SIM905
)
_HARMLESS_PREFIXES: Final = (
    "math.",
    "time.",
    "logging.",
    "warnings.",
    "os.",
    "sys.",
    "torch.cuda.",
    "torch.distributed.get_",
    "torch.distributed.is_",
    "spmd_types.get_",
    "spmd_types.has_",
)
_CALLS_BACK: Final = ("next", "map", "eval", "exec", "setattr", "compile", "cond", "vmap")


def is_harmless(name: str, method: str) -> bool:
    """Whether a call surely neither communicates nor runs the user's code.

    `name` is its imported name, if it has one, and `method` the last word of what is called.
    """
    if not name:
        return method in _HARMLESS_METHODS or method.removesuffix("_") in OPS
    module, _, function = name.rpartition(".")
    if module in OP_MODULES or module == "builtins":
        return function not in _CALLS_BACK
    return name.startswith(_HARMLESS_PREFIXES) or function == "wait_tensor"
