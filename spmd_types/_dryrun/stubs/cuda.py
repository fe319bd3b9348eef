"""What a script is told when it asks `torch.cuda` or `torch.accelerator`."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Callable
from typing import Any, Final

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.functional import batch_norm

from ..._runtime.scope import unverified
from ..._torch.patching import for_good
from .answers import tell_program

_MEMORY: Final = 80 << 30
_PROPERTIES: Final = types.SimpleNamespace(
    name="NVIDIA H100 (stand-in)",
    major=9,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=132,
    warp_size=32,
    uuid="00000000-0000-0000-0000-000000000000",
)
_HIDDEN_FROM_TORCH: Final = (
    "is_available",
    "is_initialized",
    "device_count",
    "current_accelerator",
)
_WITHOUT_EFFECT: Final = """
    init synchronize empty_cache ipc_collect set_stream set_sync_debug_mode
    manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all
    reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached set_per_process_memory_fraction
    _record_memory_history _dump_snapshot _set_allocator_settings
"""
_ZERO: Final = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached memory_usage utilization temperature power_draw clock_rate
"""


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _replace(module: Any, name: str, answer: Callable[..., Any]) -> None:
    """Dynamo wants a function of its own behind each name."""
    for_good.wrap(module, name)(lambda original, *args, **kwargs: answer(*args, **kwargs))


class Event:
    __init__ = record = wait = synchronize = _nothing
    query = _always(True)
    # Not zero, since scripts divide by it.
    elapsed_time = _always(1.0)


class Stream(contextlib.nullcontext[None]):
    wait_stream = wait_event = synchronize = _nothing
    query = _always(True)
    cuda_stream = priority = 0
    device = torch.device("cuda", 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def install(devices: int) -> None:
    current = 0

    def set_device(device: Any) -> None:
        nonlocal current
        current = device if isinstance(device, int) else torch.device(device).index or 0

    def rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    answers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_WITHOUT_EFFECT.split(), _nothing),
        **dict.fromkeys(_ZERO.split(), _always(0)),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: current),
        **dict.fromkeys(("current_stream", "default_stream"), _always(Stream())),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), _always((_MEMORY, _MEMORY))),
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported"), _always(True)),
        **dict.fromkeys(("is_available", "is_initialized"), _always(True)),
        "stream": Stream,
        "device_count": _always(devices),
        "current_accelerator": _always(torch.device("cuda")),
        "is_current_stream_capturing": _always(False),
        "get_device_name": _always(_PROPERTIES.name),
        "get_device_capability": _always((_PROPERTIES.major, _PROPERTIES.minor)),
        "get_device_properties": _always(_PROPERTIES),
        "memory_stats": lambda *args, **kwargs: collections.defaultdict(int),
        "memory_summary": _always(""),
        "get_rng_state": rng_state,
        "get_rng_state_all": lambda: [rng_state() for _ in range(devices)],
    }
    modules = (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator)
    for name, answer in answers.items():
        for module in [module for module in modules if hasattr(module, name)]:
            if name in _HIDDEN_FROM_TORCH:
                tell_program(module, name, answer)
            else:
                _replace(module, name, answer)
    tell_program(torch.cuda.nccl, "version", _always((2, 27, 0)))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        _replace(torch.cuda.nvtx, name, _always(0))
    for name in ("start", "stop"):
        _replace(torch.cuda.profiler, name, _nothing)
    for context in (torch.cuda.device, torch.accelerator.device_index):
        for name in ("__init__", "__enter__", "__exit__"):
            for_good.replace(context, name, _always(_nothing))
    for_good.replace(torch.cuda, "Event", _always(Event))
    for_good.replace(torch.cuda, "Stream", _always(Stream))
    for name in [name for name in vars(torch.cuda) if name.endswith("Tensor")]:
        for_good.replace(torch.cuda, name, _always(getattr(torch, name)))
    _allow_sync_batch_norm()
    _answer_demands_for_a_gpu()


def _answer_demands_for_a_gpu() -> None:
    @for_good.wrap(torch.nn.parallel.DistributedDataParallel, "_check_comm_hook")
    def check_hook(original: Any, ddp: Any, hook: Any) -> None:
        if not getattr(hook, "__name__", "").startswith("bf16_compress"):
            original(ddp, hook)

    @for_good.wrap(torch.optim.Optimizer, "add_param_group")
    def add_group(original: Any, optimizer: Any, param_group: dict[str, Any]) -> None:
        original(optimizer, param_group)
        if param_group.get("capturable"):
            param_group["capturable"] = False

    @for_good.wrap(FullyShardedDataParallel, "__init__")
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("check cannot run FullyShardedDataParallel, only fully_shard")


def _allow_sync_batch_norm() -> None:
    """Its kernels exist only for GPUs."""
    ddp = torch.nn.parallel.DistributedDataParallel
    _replace(ddp, "_passing_sync_batchnorm_handle", _nothing)

    @for_good.wrap(torch.nn.SyncBatchNorm, "forward")
    def normalise(original: Any, norm: Any, input: torch.Tensor) -> Any:
        if not norm.training:
            return original(norm, input)
        unverified("SyncBatchNorm does not exchange its statistics here")
        return batch_norm(input, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
