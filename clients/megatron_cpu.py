"""Stand-ins that let megatron-core run without CUDA, Apex or Transformer Engine.

None of them knows about spmd_types, and no file of Megatron's is edited.
"""

import contextlib
import os
import types
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


class CudaMeansCpu(TorchFunctionMode):
    """Megatron makes some tensors with device="cuda", and asserts that gradients are there."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": "cpu"}
        result = func(*args, **(kwargs or {}))
        is_type_name = func is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if is_type_name else result


def layer_norm(config, hidden_size, eps=1e-5):
    """Apex's marks its parameters like this. Megatron's fallback refuses sequence parallelism."""
    norm = torch.nn.LayerNorm(hidden_size, eps=eps)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return norm


def accumulate_weight_gradient(inputs, grad_output, main_grad):
    """Apex's fused kernel. Like any extension, it is out of sight of Python."""
    with torch._C.DisableTorchFunction():
        main_grad.add_(grad_output.t() @ inputs)


def as_if_moved(value, as_numpy=False, record_stream=False):
    """Megatron turns split sizes into arrays only when it moves them off the GPU."""
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


@contextlib.contextmanager
def on_cpu():
    from megatron.core.tensor_parallel import layers, random
    from megatron.core.transformer import torch_norm
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    stream = mock.Mock(name="stream")
    kernels = types.SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate_weight_gradient,
        wgrad_gemm_accum_fp16=accumulate_weight_gradient,
    )
    stand_ins = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "Stream", lambda *args, **kwargs: stream),
        (torch.cuda, "current_stream", lambda: stream),
        (torch.cuda, "stream", contextlib.nullcontext),
        (random, "_get_cuda_rng_state", lambda *args, **kwargs: torch.get_rng_state()),
        (random, "_set_cuda_rng_state", lambda *args, **kwargs: None),
        (torch_norm.WrappedTorchNorm, "__new__", lambda cls, *a, **k: layer_norm(*a, **k)),
        (layers, "fused_weight_gradient_mlp_cuda", kernels),
        (layers, "_grad_accum_fusion_available", True),
        (token_dispatcher, "maybe_move_tensor_to_cpu", as_if_moved),
        (moe_utils, "te_general_gemm", None),  # Without Transformer Engine it is left undefined.
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in, create=True))
        stack.enter_context(mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(CudaMeansCpu())
        names = ("model-parallel-rng", "expert-parallel-rng", "data-parallel-rng")
        random.get_cuda_rng_tracker().set_states(dict.fromkeys(names, torch.get_rng_state()))
        yield
