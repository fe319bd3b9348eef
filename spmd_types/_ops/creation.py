"""Operations that make values: factories, fills, random numbers and `nn.init`."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._core.rules.sharding import DimMap
from .._torch.arguments import leaves
from .labels import elementwise, unsharded
from .op import BoundCall, Op, Result, rows


def _has_tensor(call: BoundCall, params: str) -> bool:
    return bool(call.tensors(params.split()))


def _filled_with(param: str) -> Callable[[BoundCall], Result]:
    def result(call: BoundCall) -> Result:
        if _has_tensor(call, param):
            return Result.COMPUTED
        values = leaves(call.arguments.get(param))
        is_zero = all(isinstance(value, (int, float)) and not value for value in values)
        return Result.ZERO if is_zero else Result.LITERAL

    return result


_from_data = _filled_with("data")


def _data_is_linear(call: BoundCall) -> str:
    """Numbers are operands only beside tensors, where they would be added to a pending sum."""
    return "data" if _has_tensor(call, "data") and call["dtype"] is not torch.bool else ""


def _data_dims(call: BoundCall) -> DimMap | None:
    return elementwise(call) if isinstance(call["data"], torch.Tensor) else unsharded()(call)


def _unless_given(params: str, otherwise: Result) -> Callable[[BoundCall], Result]:
    return lambda call: Result.COMPUTED if _has_tensor(call, params) else otherwise


def _tensor_fill(param: str) -> Callable[[BoundCall], str]:
    return lambda call: param if _has_tensor(call, param) else ""


def _like(names: str, result: Result) -> list[Op]:
    return rows(names, like="input", result=result)


def _new(names: str, result: Result) -> list[Op]:
    return rows(names, like="input", result=result, own_shape=True)


def _full(name: str, params: str, *, own_shape: bool = False) -> Op:
    linear, result = _tensor_fill("fill_value"), _filled_with("fill_value")
    return Op(name, params, linear, like="input", result=result, own_shape=own_shape)


def _fills(
    names: str, result: Result | Callable[[BoundCall], Result], params: str = "input"
) -> list[Op]:
    return rows(
        names,
        params,
        _tensor_fill("value"),
        dims=elementwise,
        like="input",
        result=result,
        overwrites=True,
        aliases={"tensor": "input", "val": "value"},
    )


_INITIALISERS = """
    kaiming_uniform kaiming_normal xavier_uniform xavier_normal trunc_normal orthogonal
"""

ROWS = [
    *rows("zeros", "*size", result=Result.ZERO),
    *rows("ones", "*size", result=Result.LITERAL),
    *rows("empty empty_strided empty_permuted", "*size", result=Result.EMPTY),
    *rows("rand randn randint randperm", "*size", result=Result.RANDOM),
    *rows("full", "size fill_value", _tensor_fill("fill_value"), result=_filled_with("fill_value")),
    *rows(
        "tensor scalar_tensor",
        "data dtype",
        _data_is_linear,
        dims=_data_dims,
        result=_from_data,
    ),
    # What these are given may be any rank's data, so without a tensor they give no type.
    *rows("as_tensor asarray", "data dtype", _data_is_linear, dims=_data_dims, view=True),
    *rows(
        "arange range linspace logspace",
        "start end step",
        result=_unless_given("start end step", Result.CONSTANT),
    ),
    *rows(
        """eye tril_indices triu_indices fft_fftfreq fft_rfftfreq
        hann_window hamming_window bartlett_window blackman_window kaiser_window""",
        "*size",
        result=Result.CONSTANT,
    ),
    *rows("normal", "mean std", dims=elementwise, result=_unless_given("mean std", Result.RANDOM)),
    *_like("zeros_like", Result.ZERO),
    *_like("ones_like", Result.LITERAL),
    *_like("empty_like", Result.EMPTY),
    *_like("rand_like randn_like randint_like", Result.RANDOM),
    _full("full_like", "input fill_value"),
    *_new("new_zeros", Result.ZERO),
    *_new("new_ones", Result.LITERAL),
    *_new("new_empty new_empty_strided", Result.EMPTY),
    _full("new_full", "input size fill_value", own_shape=True),
    *rows(
        "new_tensor",
        "input data",
        _data_is_linear,
        dims=_data_dims,
        like="input",
        result=_from_data,
        own_shape=True,
        varies_with_like=True,
    ),
    *_fills("zero", Result.ZERO),
    *_fills("fill constant", _filled_with("value"), "input value"),
    *_fills("normal_ uniform random exponential cauchy log_normal geometric", Result.RANDOM),
    *_fills(_INITIALISERS, Result.RANDOM),
    *_fills("bernoulli_", _unless_given("p", Result.RANDOM), "input p"),
]
