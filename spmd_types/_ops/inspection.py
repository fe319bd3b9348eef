"""Calls that give a Python value: those that read a tensor's values, and those that do not."""

from __future__ import annotations

from .._core.rules.sharding import Whole
from .labels import unsharded
from .op import Result, rows

_READ = unsharded(Whole("each rank would read its own piece, and take it for the whole tensor"))

# Printing is here too: it is allowed for every type, in every mode.
_METADATA = """
    len size dim ndimension numel nelement stride storage_offset dim_order element_size get_device
    untyped_storage storage _typed_storage storage_type data_ptr const_data_ptr _is_view is_complex
    is_contiguous is_floating_point is_inference is_pinned is_shared is_signed is_conj is_neg
    is_same_size is_set_to is_coalesced is_distributed sparse_dim dense_dim _nnz
    _is_zerotensor result_type can_cast promote_types requires_grad_ retain_grad record_stream
    share_memory_ register_hook register_post_accumulate_grad_hook sym_size sym_stride sym_numel
    sym_storage_offset repr str format hash dir reduce_ex setstate dlpack_device device
    _has_compatible_shallow_copy_type _set_grad_enabled _debug_has_internal_overlap
"""
_READS = """
    item tolist numpy __bool__ __int__ __float__ __complex__ __index__ array dlpack contains
    is_nonzero equal allclose _local_scalar_dense
"""

ROWS = [
    *rows(_METADATA, result=Result.METADATA),
    *rows("_assert _assert_async _assert_tensor_metadata", result=Result.METADATA),
    *rows(_READS, "input other", dims=_READ, result=Result.READ),
]
