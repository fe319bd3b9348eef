"""Each name that we take from `torch._C`, once. They are aliases, so using one costs no call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Final

import torch
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DispatchKey as DispatchKey
from torch._C._distributed_c10d import GradBucket as GradBucket
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Reducer as Reducer
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore

bindings: Final[Any] = torch._C
"""The module itself, for patching it."""

# The stack of TorchFunctionModes.
function_modes_enabled: Final[Callable[[], bool]] = bindings._is_torch_function_mode_enabled
count_function_modes: Final[Callable[[], int]] = bindings._len_torch_function_stack
function_mode_at: Final[Callable[[int], Any]] = bindings._get_function_stack_at
push_function_mode: Final[Callable[[Any], None]] = bindings._push_on_torch_function_stack
pop_function_mode: Final[Callable[[], Any]] = bindings._pop_torch_function_stack

# The dispatcher, and its stack of TorchDispatchModes.
count_dispatch_modes: Final[Callable[[], int]] = bindings._len_torch_dispatch_stack
push_dispatch_mode: Final[Callable[[Any], None]] = bindings._push_on_torch_dispatch_stack
pop_dispatch_mode: Final[Callable[[Any], Any]] = bindings._pop_torch_dispatch_stack
get_dispatch_mode: Final[Callable[[Any], Any]] = bindings._get_dispatch_mode
FAKE_MODE: Final = bindings._TorchDispatchModeKey.FAKE
NO_DISPATCH: Final = bindings._disabled_torch_dispatch_impl
"""The `__torch_dispatch__` of a class that has none of its own."""
has_kernel: Final[Callable[[str], bool]] = bindings._dispatch_has_kernel
has_kernel_for: Final[Callable[[str, Any], bool]] = bindings._dispatch_has_kernel_for_dispatch_key
operator_names: Final[Callable[[], list[str]]] = bindings._dispatch_get_all_op_names
DisableDispatch: Final = bindings._DisableTorchDispatch
DisableFuncTorch: Final = bindings._DisableFuncTorch
DisableAutocast: Final = bindings._DisableAutocast

# Thread-local objects, which autograd's threads inherit. Torch 2.11 cannot remove one.
is_stashed: Final[Callable[[str], bool]] = bindings._is_key_in_tls
get_stashed: Final[Callable[[str], Any]] = bindings._get_obj_in_tls
stash: Final[Callable[[str, Any], None]] = bindings._stash_obj_in_tls
unstash: Final[Callable[[str], None] | None] = getattr(bindings, "_remove_obj_from_tls", None)

# Autograd.
FunctionBase: Final = bindings._FunctionBase
AccumulateGrad: Final = bindings._functions.AccumulateGrad
running_node: Final[Callable[[], Any]] = bindings._current_autograd_node
next_node_number: Final[Callable[[], int]] = bindings._autograd._get_sequence_nr
node_number: Final[Callable[[Any], int]] = operator.methodcaller("_sequence_nr")
saved_tensors_hooks: Final = bindings._autograd._top_saved_tensors_default_hooks
in_transform: Final[Callable[[], bool]] = bindings._are_functorch_transforms_active
is_legacy_batched: Final[Callable[[Any], bool]] = bindings._functorch.is_legacy_batchedtensor

# Tensors and their memory.
TensorBase: Final = bindings.TensorBase
Generator: Final = bindings.Generator
has_storage: Final[Callable[[Any], bool]] = bindings._has_storage
storage_id: Final[Callable[[Any], int]] = bindings._storage_id
storage_use_count: Final[Callable[[int], int]] = bindings._storage_Use_Count
storage_at_address: Final = bindings._construct_storage_from_data_pointer
parse_to: Final = bindings._nn._parse_to
flatten_dense_tensors: Final = bindings._nn.flatten_dense_tensors
unflatten_dense_tensors: Final = bindings._nn.unflatten_dense_tensors

# Process groups.
Future: Final = bindings.Future
register_comm_hook: Final = bindings._distributed_c10d._register_comm_hook
work_from_future: Final = bindings._distributed_c10d._create_work_from_future


def in_backward() -> bool:
    """Whether autograd's engine is running on this thread, checkpoint recomputation included."""
    return bool(bindings._current_graph_task_id() != -1)
