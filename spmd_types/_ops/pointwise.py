"""Operations that work element by element: arithmetic, activations, casts and copies."""

from __future__ import annotations

from typing import Any

import torch

from .._core.rules.sharding import DimMap
from .._torch.arguments import leaves
from .labels import WHOLE, elementwise, relate
from .op import BoundCall, Groups, Op, rows


def pointwise(names: str, params: str = "input", linear: Groups = "", **fields: Any) -> list[Op]:
    return rows(names, params, linear, dims=elementwise, pointwise=True, **fields)


def _division(call: BoundCall) -> str:
    return "" if call["rounding_mode"] else "input"


def _cast(call: BoundCall) -> str:
    """A cast to bool is a comparison, even of integers."""
    for target in leaves([value for name, value in call.arguments.items() if name != "input"]):
        if getattr(target, "dtype", target) is torch.bool or "Bool" in str(type(target)):
            return ""
    return "" if "Bool" in str(call["dtype"]) else "input"


def _unless_training(call: BoundCall) -> str:
    return "" if call["training"] and call.get("p", 0.5) else "input"


def _prelu(call: BoundCall) -> DimMap | None:
    dims = range(call["input"].ndim)
    channels = call["weight"].numel() > 1
    weight = [1 if channels else WHOLE] * call["weight"].ndim
    return relate(call, {"input": dims, "weight": weight}, dims)


# Most other pointwise operations need no row: the registry finds them by PyTorch's own tag.
_NONLINEAR = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh fix clip sigmoid tanh
    greater greater_equal less less_equal not_equal isclose isreal isfinite isinf isnan
    mod and or xor invert lshift rshift heaviside float_power
    relu relu6 elu selu celu gelu silu mish softplus softsign softshrink hardshrink tanhshrink
    hardtanh hardsigmoid hardswish leaky_relu rrelu log_sigmoid logsigmoid threshold _threshold
    special_expit special_logit special_erf special_erfc special_erfinv special_exp2
    special_expm1 special_log1p special_digamma special_psi special_gammaln special_gammainc
    special_gammaincc special_polygamma special_multigammaln special_i0 special_ndtr
    special_round special_sinc special_airy_ai special_scaled_modified_bessel_k0
    special_scaled_modified_bessel_k1 bool fake_quantize_per_tensor_affine
"""
_CASTS = """
    float double half bfloat16 cfloat cdouble chalf int long short char byte
    cpu cuda xpu pin_memory contiguous resolve_conj resolve_neg to_dense coalesce
"""

ROWS = [
    *pointwise(_NONLINEAR, "input other"),
    *pointwise("add", "input other", "input other", adds=True),
    *pointwise("sub subtract rsub", "input other", "input other"),
    *pointwise("mul multiply", "input other", "input | other", divisor=lambda other: 1 / other),
    *pointwise("div divide true_divide truediv", "input other", _division, divisor=float),
    *pointwise("floor_divide", "input other", divisor=float),
    *pointwise("neg negative deg2rad rad2deg conj_physical clone", "input", "input"),
    *pointwise("ldexp", "input other", "input"),
    *pointwise("xlogy special_xlogy special_xlog1py", "input other", "input"),
    *pointwise("complex", "real imag", "real imag"),
    *pointwise("polar", "abs angle", "abs"),
    *pointwise("lerp", "input end weight", "input end"),
    *pointwise("addcmul", "input tensor1 tensor2 value", "input tensor1 | input tensor2"),
    *pointwise("addcdiv", "input tensor1 tensor2 value", "input tensor1"),
    *pointwise("Tensor.where", "input condition other", "input other"),
    *pointwise("masked_fill", "input mask value", "input value"),
    # Every rank drops the same elements, since generators are taken to be in step.
    *pointwise("dropout dropout1d dropout2d dropout3d feature_dropout", "input p", "input"),
    *pointwise("alpha_dropout feature_alpha_dropout", "input p training", _unless_training),
    *pointwise("native_dropout bernoulli poisson binomial _standard_gamma", "input p"),
    *pointwise("native_dropout_backward", "grad_output mask", "grad_output"),
    *rows("prelu", "input weight", dims=_prelu),
    # Casts and copies.
    *pointwise(_CASTS, "input", "input", view=True),
    *pointwise(
        "positive pos detach alias conj real imag data lift_fresh", "input", "input", view=True
    ),
    *pointwise("_conj _neg_view _lazy_clone alias_copy detach_copy", "input", "input"),
    *pointwise("to_sparse to_sparse_coo to_sparse_csr to_sparse_csc", "input", "input"),
    *pointwise("to type_as", "input other", _cast, like="other tensor", view=True),
    *pointwise("type _to_copy", "input dtype", _cast, view=True),
    *pointwise("copy", "input src", "src", like="input", overwrites=True, aliases={"other": "src"}),
]
