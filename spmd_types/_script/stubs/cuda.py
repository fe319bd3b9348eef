"""What a script is told when it asks `torch.cuda` or `torch.accelerator`."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Callable, Mapping
from typing import Any, Final

import torch

from ..._torch.patching import for_good
from ..cards import Card
from .answers import always, nothing, tell_all, tell_program
from .devices import CurrentGpu, gpu_index

_HIDDEN_FROM_TORCH: Final = (
    "is_available",
    "is_initialized",
    "device_count",
    "current_accelerator",
)
_WITHOUT_EFFECT: Final = """
    init synchronize empty_cache ipc_collect set_stream set_sync_debug_mode
    reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached set_per_process_memory_fraction
    _record_memory_history _dump_snapshot _set_allocator_settings
"""
_ZERO: Final = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached memory_usage utilization temperature power_draw clock_rate
"""


class Event:
    __init__ = record = wait = synchronize = nothing
    query = always(True)
    # Not zero, since scripts divide by it.
    elapsed_time = always(1.0)


class Stream(contextlib.nullcontext[None]):
    wait_stream = wait_event = synchronize = nothing
    query = always(True)
    cuda_stream = priority = 0
    device = torch.device("cuda", 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def _set_device(device: Any) -> None:
    CurrentGpu.index, CurrentGpu.is_chosen = gpu_index(device) or 0, True


def _properties(card: Card) -> Any:
    return types.SimpleNamespace(
        name=f"NVIDIA {card.name} (stand-in)",
        major=card.major,
        minor=card.minor,
        total_memory=int(card.memory_gib * 1024) << 20,
        multi_processor_count=card.processors,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        uuid="00000000-0000-0000-0000-000000000000",
    )


def install(card: Card, devices: int, own_answers: Mapping[str, Callable[..., Any]]) -> None:
    """`own_answers` stand for more functions, such as those of the random generator."""
    CurrentGpu.card, properties = card, _properties(card)
    answers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_WITHOUT_EFFECT.split(), nothing),
        **dict.fromkeys(_ZERO.split(), always(0)),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _set_device),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: CurrentGpu.index),
        **dict.fromkeys(("current_stream", "default_stream"), always(Stream())),
        **dict.fromkeys(
            ("mem_get_info", "get_memory_info"), always((properties.total_memory,) * 2)
        ),
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported"), always(card.major >= 8)),
        **dict.fromkeys(("is_available", "is_initialized"), always(True)),
        "stream": Stream,
        "device_count": always(devices),
        "current_accelerator": always(torch.device("cuda")),
        "is_current_stream_capturing": always(False),
        "get_device_name": always(properties.name),
        "get_device_capability": always((card.major, card.minor)),
        "get_device_properties": always(properties),
        "memory_stats": lambda *args, **kwargs: collections.defaultdict(int),
        "memory_summary": always(""),
        **own_answers,
    }
    modules = (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator)
    for name, answer in answers.items():
        for module in [module for module in modules if hasattr(module, name)]:
            if name in _HIDDEN_FROM_TORCH:
                tell_program(module, name, answer)
            else:
                tell_all(module, name, answer)
    tell_program(torch.cuda.nccl, "version", always((2, 27, 0)))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        tell_all(torch.cuda.nvtx, name, always(0))
    for name in ("start", "stop"):
        tell_all(torch.cuda.profiler, name, nothing)
    for context in (torch.cuda.device, torch.accelerator.device_index):
        for name in ("__init__", "__enter__", "__exit__"):
            for_good.replace(context, name, always(nothing))
    for_good.replace(torch.cuda, "Event", always(Event))
    for_good.replace(torch.cuda, "Stream", always(Stream))
    for name in [name for name in vars(torch.cuda) if name.endswith("Tensor")]:
        for_good.replace(torch.cuda, name, always(getattr(torch, name)))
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

    tell_all(torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", nothing)
