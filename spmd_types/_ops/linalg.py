"""Linear algebra on batches of matrices, and Fourier transforms."""

from __future__ import annotations

from .._core.rules.sharding import DimMap
from .labels import WHOLE, Rule, along, batched, relate, without
from .op import BoundCall, Op, rows


def _solving(right: str, **core: int) -> Rule:
    """Each column of the right-hand side is solved for alone; with `left=False`, each row."""

    def rule(call: BoundCall) -> DimMap | None:
        shape = call[right].shape
        takes_vectors = call.op.name in ("linalg_solve", "linalg_solve_ex", "linalg_lstsq")
        if takes_vectors and (len(shape) == 1 or shape == call["input"].shape[:-1]):
            return batched(**core, **{right: 1})(call)
        dims = batched(**core, **{right: 2})(call)
        if dims is None or len(call.outputs) > 1:
            return dims
        last = [WHOLE, "column"] if call.get("left", True) else ["row", WHOLE]
        inputs = [
            [*labels[:-2], *last] if labels and operand.param == right else labels
            for operand, labels in zip(call.operands, dims.inputs, strict=True)
        ]
        return DimMap(inputs, [[*dims.outputs[0][:-2], *last]])

    return rule


def _fft_nd(call: BoundCall) -> DimMap | None:
    dims = call["dim"]
    if dims is None and call["s"] is not None:
        dims = list(range(-len(call["s"]), 0))
    labels = without(call["input"].ndim, dims)
    return relate(call, {"input": labels}, labels)


def _transforms(suffix: str, params: str, dims: Rule) -> list[Op]:
    names = (f"fft_{kind}fft{suffix}" for kind in ("", "i", "r", "ir", "h", "ih"))
    return rows(" ".join(names), params, "input", dims=dims)


_OF_A_MATRIX = """
    cholesky cholesky_inverse det logdet slogdet inverse pinverse matrix_exp matrix_power qr svd
    geqrf lu _lu_with_info linalg_cholesky linalg_cholesky_ex linalg_det linalg_slogdet linalg_inv
    linalg_inv_ex linalg_pinv linalg_matrix_exp linalg_matrix_power linalg_matrix_rank linalg_qr
    linalg_svd linalg_svdvals linalg_eig linalg_eigvals linalg_eigh linalg_eigvalsh linalg_cond
    linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_ldl_factor linalg_ldl_factor_ex
"""

ROWS = [
    *rows(_OF_A_MATRIX, dims=batched(input=2, atol=0, rtol=0, rcond=0, tol=0)),
    *rows("linalg_vander", dims=lambda call: batched(input=int(call["N"] is None))(call)),
    *rows("linalg_solve", "input B", "B", dims=_solving("B", input=2)),
    *rows("linalg_solve_ex linalg_lstsq", "input B", dims=_solving("B", input=2)),
    *rows("linalg_solve_triangular", "input B", "B", dims=_solving("B", input=2)),
    *rows("linalg_tensorsolve", "input B", "B"),
    *rows("cholesky_solve", "input input2", "input", dims=_solving("input", input2=2)),
    *rows("triangular_solve", "b input", dims=batched(b=2, input=2)),
    *rows(
        "lu_solve",
        "input LU_data LU_pivots",
        "input",
        dims=_solving("input", LU_data=2, LU_pivots=1),
    ),
    *rows(
        "linalg_lu_solve linalg_ldl_solve", "LU pivots B", "B", dims=_solving("B", LU=2, pivots=1)
    ),
    *rows("lu_unpack", "LU_data LU_pivots", dims=batched(LU_data=2, LU_pivots=1)),
    *rows("linalg_householder_product orgqr", "input tau", dims=batched(input=2, tau=1)),
    *rows("ormqr", "input tau other", "other", dims=_solving("other", input=2, tau=1)),
    *_transforms("", "input n dim", along(-1)),
    *_transforms("2", "input s dim", along((-2, -1))),
    *_transforms("n", "input s dim", _fft_nd),
    *rows("fft_fftshift fft_ifftshift", "input dim", "input", dims=along()),
    *rows(
        "stft", "input n_fft hop_length win_length window", "input | window", dims=batched(input=1)
    ),
    *rows("istft", "input", "input", dims=batched(input=2)),
]
