"""Annotations and control of checking. All of it can be left in a program that runs unchecked."""

from ._runtime.annotations.tensors import (
    assert_local_type,
    assert_local_type_like,
    assert_type,
    assert_type_like,
    get_local_type,
    get_partition_spec,
    has_local_type,
    mutate_type,
    reinterpret_no_grad,
)
from ._runtime.boundaries import Infer
from ._runtime.control import (
    is_type_checking,
    local,
    local_map,
    no_typecheck,
    register_no_typecheck,
)
from ._runtime.functions.registry import (
    register_autograd_function,
    register_decomposition,
    register_local_autograd_function,
)
from ._runtime.mesh.current import current_mesh
from ._runtime.specs import merge_types
from ._runtime.trace_log import trace

__all__ = [
    "Infer",
    "assert_local_type",
    "assert_local_type_like",
    "assert_type",
    "assert_type_like",
    "current_mesh",
    "get_local_type",
    "get_partition_spec",
    "has_local_type",
    "is_type_checking",
    "local",
    "local_map",
    "merge_types",
    "mutate_type",
    "no_typecheck",
    "register_autograd_function",
    "register_decomposition",
    "register_local_autograd_function",
    "register_no_typecheck",
    "reinterpret_no_grad",
    "trace",
]
