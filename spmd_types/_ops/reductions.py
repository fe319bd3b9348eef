"""Operations that reduce dims, or scan and sort along them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from .._core.diagnostics.errors import DTensorPropagationError
from .._core.rules.sharding import DimMap, Whole
from .labels import (
    MEAN,
    WHOLE,
    Labeller,
    Rule,
    aligned,
    along,
    broadcast,
    elementwise,
    reduced,
    relate,
    unsharded,
    without,
)
from .op import BoundCall, rows

_NOT_A_SUM = Whole("the ranks' results would be neither pieces nor summands of the whole result")
_NORM = Whole(
    "the norms of the pieces do not add up to the norm of the whole",
    help='sum the squares, reduce them with all_reduce(x, "{axis}", src=P, dst=R), '
    "and then take the root",
    error_class=DTensorPropagationError,
)
_SOFTMAX = Whole("each rank would normalise over its own piece alone")
_SCAN = Whole("each rank would start again at its own piece")
_ORDER = Whole(
    "each rank would order the elements of its own piece alone",
    help="gather it first; or, if that is meant, as in routing tokens to experts, run this part "
    "under spmd.local() and declare the sharding of what comes out of it",
)
_DATA_DEPENDENT = Whole(
    "the size of its result depends on the values, so the ranks' results are not equal pieces",
    help="run this part under spmd.local(), and declare the sharding of what comes out of it",
)


def _dims(call: BoundCall, default: Any = None) -> Any:
    dims = call.get("dim", default)
    # `std(x, True)` gives `unbiased`, and an empty list means every dim.
    return None if isinstance(dims, bool) or dims in ((), []) else dims


def reduction(why: Whole | None, default: Any = None, params: str = "input") -> Rule:
    """With no `why`, the reduction is a sum."""

    def rule(call: BoundCall) -> DimMap | None:
        inputs, dims = broadcast(call, params)
        is_or = any(tensor.dtype is torch.bool for tensor in call.outputs)
        return reduced(
            call, inputs, len(dims), _dims(call, default), why or (is_or and WHOLE) or None
        )

    return rule


def _extremum(call: BoundCall) -> DimMap | None:
    binary = isinstance(call.get("other", call["dim"]), torch.Tensor)
    return elementwise(call) if binary else reduction(_NOT_A_SUM)(call)


def _truth(call: BoundCall) -> DimMap | None:
    return elementwise(call) if call["dim"] in ((), []) else reduction(_NOT_A_SUM)(call)


def _quantile(call: BoundCall) -> DimMap | None:
    ndim = call["input"].ndim
    labels = without(ndim, call["dim"], _ORDER)
    kept = labels if call["keepdim"] else [dim for dim in labels if dim is not _ORDER]
    levels: list[Hashable] = ["q"] * getattr(call["q"], "ndim", 0)
    return relate(call, {"input": labels, "q": levels}, [*levels, *kept])


def _trapezoid(call: BoundCall) -> DimMap | None:
    y, x = call["y"], call["x"]
    if x is not None and x.ndim not in (1, y.ndim):
        return None
    labels = without(y.ndim, call.get("dim", -1))
    inputs: dict[str, Labeller] = {
        "y": labels,
        "x": lambda x: aligned(x.shape, y.shape, labels) if x.ndim > 1 else [WHOLE],
    }
    kept = [dim for dim in labels if dim is not WHOLE]
    return relate(call, inputs, lambda tensor: labels if tensor.ndim == y.ndim else kept)


def _histogram(call: BoundCall) -> DimMap | None:
    """Counts add up across ranks, as long as the bins do not depend on the values."""
    if call.get("min", 0) == call.get("max", 0):
        return unsharded(Whole("its bins depend on the values, which differ between ranks"))(call)
    dims = range(call["input"].ndim)
    return relate(call, {"input": dims}, [None], summed=dims)


def _searchsorted(call: BoundCall) -> DimMap | None:
    if not isinstance(call["input"], torch.Tensor):
        return unsharded()(call)
    dims = range(call["input"].ndim)
    table = without(call["sorted_sequence"].ndim, -1, _ORDER)
    return relate(call, {"input": dims, "sorted_sequence": table, "sorter": table}, dims)


def _lookup(param: str) -> Rule:
    """Each element of `param` is looked up in the other operand."""

    def rule(call: BoundCall) -> DimMap | None:
        dims = range(getattr(call[param], "ndim", 0))
        return relate(call, {param: dims}, dims)

    return rule


def _renorm(call: BoundCall) -> DimMap | None:
    labels: list[Hashable] = [_NORM] * call["input"].ndim
    labels[call["dim"]] = "slice"
    return relate(call, {"input": labels}, labels)


def _where(call: BoundCall) -> DimMap | None:
    return elementwise(call) if len(call.arguments) > 1 else unsharded(_DATA_DEPENDENT)(call)


def _sum(call: BoundCall) -> str:
    return "" if call["dtype"] is torch.bool else "input"


_BY_DIM = "input dim keepdim"

ROWS = [
    *rows("sum", _BY_DIM, _sum, dims=reduction(None)),
    *rows("nansum count_nonzero", _BY_DIM, dims=reduction(None)),
    *rows("mean", _BY_DIM, "input", dims=reduction(MEAN)),
    *rows("nanmean", _BY_DIM, dims=reduction(MEAN)),
    *rows("max min", _BY_DIM, dims=_extremum),
    *rows("all any", _BY_DIM, dims=_truth),
    *rows("amax amin aminmax argmax argmin prod hash_tensor", _BY_DIM, dims=reduction(_NOT_A_SUM)),
    *rows("logsumexp special_logsumexp", _BY_DIM, dims=reduction(_NOT_A_SUM)),
    *rows("std var std_mean var_mean", "input dim unbiased keepdim", dims=reduction(_NOT_A_SUM)),
    *rows("median nanmedian", _BY_DIM, dims=reduction(_ORDER)),
    *rows("mode", _BY_DIM, dims=reduction(_ORDER, -1)),
    *rows("kthvalue", "input k dim keepdim", dims=reduction(_ORDER, -1)),
    *rows("quantile nanquantile", "input q dim keepdim", dims=_quantile),
    *rows("norm linalg_norm linalg_vector_norm", "input ord dim keepdim", dims=reduction(_NORM)),
    *rows("linalg_matrix_norm", "input ord dim keepdim", dims=reduction(_NORM, (-2, -1))),
    *rows("powsum linalg__powsum", "input ord dim keepdim", dims=reduction(None)),
    *rows("dist", "input other p", dims=reduction(_NORM, None, "input other")),
    *rows("cosine_similarity", "input other dim eps", dims=reduction(_NORM, 1, "input other")),
    *rows("pairwise_distance", "input other p", dims=reduction(_NORM, -1, "input other")),
    *rows("linalg_vecdot", "input y", "input | y", dims=reduction(None, -1, "input y")),
    *rows("trapezoid trapz cumulative_trapezoid", "y x", "y | x", dims=_trapezoid),
    *rows("histc", "input bins min max", dims=_histogram),
    *rows("bincount", "input weights minlength", "weights", dims=unsharded(_DATA_DEPENDENT)),
    # Along a dim.
    *rows("cumsum", "input dim", _sum, dims=along(why=_SCAN)),
    *rows("cumprod cummax cummin logcumsumexp", "input dim", dims=along(why=_SCAN)),
    *rows(
        "softmax log_softmax softmin _softmax _log_softmax", "input dim", dims=along(why=_SOFTMAX)
    ),
    *rows(
        "special_softmax special_log_softmax _safe_softmax", "input dim", dims=along(why=_SOFTMAX)
    ),
    *rows(
        "_softmax_backward_data _log_softmax_backward_data",
        "input output dim",
        "input",
        dims=along(others="output", why=_SOFTMAX),
        aliases={"grad_output": "input"},
    ),
    *rows("gumbel_softmax", "input tau hard eps dim", dims=along(-1, why=_SOFTMAX)),
    *rows("normalize", "input p dim", dims=along(1, why=_NORM)),
    *rows("renorm", "input p dim", dims=_renorm),
    *rows("glu", "input dim", dims=along(-1)),
    *rows("sort argsort", "input dim", dims=along(-1, why=_ORDER)),
    *rows("msort", dims=along(0, why=_ORDER)),
    *rows("topk", "input k dim", dims=along(-1, why=_ORDER)),
    *rows("multinomial", dims=along(-1, why=_SOFTMAX)),
    *rows(
        "diff",
        "input n dim prepend append",
        "input prepend append",
        dims=along(-1, others="prepend append"),
    ),
    *rows("gradient", "input", "input", dims=along()),
    # Searches.
    *rows("searchsorted", "sorted_sequence input", dims=_searchsorted),
    *rows("bucketize", "input boundaries", dims=_lookup("input")),
    *rows("unravel_index", "indices shape", dims=_lookup("indices")),
    *rows("isin", "elements test_elements", dims=_lookup("elements")),
    *rows("where", "condition input other", "input other", dims=_where),
    *rows(
        "nonzero nonzero_static argwhere unique unique_consecutive", dims=unsharded(_DATA_DEPENDENT)
    ),
    *rows("masked_select", "input mask", "input", dims=unsharded(_DATA_DEPENDENT)),
]
