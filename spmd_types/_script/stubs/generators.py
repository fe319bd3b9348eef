"""CUDA's random generators, which are apart from the CPU's.

As on CUDA, a state is a seed and an offset, so DTensor can give each shard an offset of its own.
The two are hashed into the seed of a CPU generator for each draw.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import secrets
import struct
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.distributed.tensor import _dispatch, _random
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from ..._torch.patching import for_good
from ..._torch.private import DisableDispatch, DisableFuncTorch, DisableTorchFunction, Generator
from .answers import always, nothing
from .devices import STAND_IN_TYPE, CurrentGpu, gpu_index, make_cuda_generators_with
from .marks import first_gpu

_STATE: Final = struct.Struct("<QQ")
# A kernel on an H100 fills about this many elements for every 4 that it adds to the offset.
_ELEMENTS_A_ROUND: Final = 1 << 20
_MOST_GPUS: Final = 128


# A kernel is handed another Python object for the same generator.
_by_address: Final[weakref.WeakValueDictionary[int, CudaGenerator]] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """On CUDA, reading or writing a state runs no op."""
    with DisableTorchFunction(), DisableDispatch(), DisableFuncTorch():
        yield


class CudaGenerator(Generator):  # type: ignore[misc]
    def __new__(cls, index: int) -> Any:
        return super().__new__(cls)

    def __init__(self, index: int) -> None:
        self._index = index
        _by_address[self._cdata] = self
        # A list, because a graph-safe state is shared by the generators that are given it.
        self._state = [int(super().initial_seed()), 0]

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self._index)

    def manual_seed(self, seed: int) -> CudaGenerator:
        self._state[:] = int(seed) % (1 << 64), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._state[0]

    def get_offset(self) -> int:
        return self._state[1]

    def set_offset(self, offset: int) -> CudaGenerator:
        self._state[1] = offset
        return self

    def advance(self, elements: int) -> None:
        self._state[1] += 4 * (1 + elements // _ELEMENTS_A_ROUND)

    def get_state(self) -> Tensor:
        with _unseen():
            return torch.tensor(list(_STATE.pack(*self._state)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> CudaGenerator:
        with _unseen():
            data = bytes(state.tolist())
        if len(data) != _STATE.size:
            raise RuntimeError(f"a CUDA generator's state has {_STATE.size} bytes, not {len(data)}")
        self._state[:] = _STATE.unpack(data)
        return self

    def graphsafe_get_state(self) -> CudaGenerator:
        return CudaGenerator(self._index).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: CudaGenerator) -> CudaGenerator:
        self._state = other._state
        return self

    def clone_state(self) -> CudaGenerator:
        return CudaGenerator(self._index).set_state(self.get_state())

    def __reduce__(self) -> Any:
        return CudaGenerator, (self._index,), self.get_state()

    def __setstate__(self, state: Tensor) -> None:
        self.set_state(state)


_defaults: Final = tuple(CudaGenerator(index) for index in range(_MOST_GPUS))
_drawing = threading.RLock()


def _default(device: Any = "cuda") -> CudaGenerator:
    index = gpu_index(device)
    return _defaults[CurrentGpu.index if index is None else index]


def is_seeded_apart() -> bool:
    return _default().initial_seed() != torch.initial_seed()


def _given(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, Generator)), None)


def source_of(given: Any, index: int | None) -> CudaGenerator | None:
    """Of a draw that is given that generator or none, on that GPU or none."""
    if given is not None:
        return _by_address.get(given._cdata)
    return None if index is None else _defaults[index]


def cpu_seed(source: CudaGenerator) -> int:
    return int.from_bytes(hashlib.sha256(_STATE.pack(*source._state)).digest()[:8], "little")


def state_to_repeat(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """If an op is about to draw on a stand-in, the CPU's state that gives the same draw."""
    source = source_of(_given(args, kwargs), first_gpu(args))
    return source and Generator().manual_seed(cpu_seed(source)).get_state()


def draw(
    run: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any], index: int | None
) -> Any:
    """Run a random op, whose operands are on that GPU or on none."""
    given = _given(args, kwargs)
    source = source_of(given, index)
    # Some ops take no generator, so the CPU's own is borrowed. No other thread may use it then.
    with _drawing:
        if source is None:
            return run()
        cpu = torch.default_generator if given is None else given
        with _unseen():
            before = Generator.get_state(cpu)
            Generator.manual_seed(cpu, cpu_seed(source))
            seeded = Generator.get_state(cpu)
        try:
            result = run()
        finally:
            with _unseen():
                has_drawn = not torch.equal(seeded, Generator.get_state(cpu))
                Generator.set_state(cpu, before)
        if has_drawn:  # Attention without dropout draws nothing.
            size = max(each.numel() for each in tree_leaves(result) if isinstance(each, Tensor))
            source.advance(size)
        return result


def seed_all(seed: int | None = None) -> None:
    seed = secrets.randbits(53) if seed is None else seed
    for generator in _defaults:
        generator.manual_seed(seed)


def _set_states(states: Sequence[Tensor]) -> None:
    for generator, state in zip(_defaults, states, strict=False):
        generator.set_state(state)


def _set_state(new_state: Tensor, device: Any = "cuda") -> None:
    _default(device).set_state(new_state)


def _get_state(device: Any = "cuda") -> Tensor:
    return _default(device).get_state()


def _gpus() -> range:
    return range(int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"]))


ANSWERS: Final[dict[str, Any]] = {
    "manual_seed": lambda seed: nothing(_default().manual_seed(seed)),
    "manual_seed_all": seed_all,
    "seed": lambda: nothing(_default().seed()),
    "seed_all": seed_all,
    "initial_seed": lambda: _default().initial_seed(),
    "get_rng_state": _get_state,
    "set_rng_state": _set_state,
    "get_rng_state_all": lambda: [_get_state(index) for index in _gpus()],
    "set_rng_state_all": _set_states,
    "_lazy_init": nothing,
    "_lazy_call": lambda callable, **_: callable(),
}
"""By their names in `torch.cuda`."""


def _unlock() -> None:
    global _drawing
    _drawing = threading.RLock()


def install() -> None:
    for generator in _defaults:
        generator.seed()
    os.register_at_fork(after_in_child=_unlock)
    make_cuda_generators_with(CudaGenerator)
    for_good.replace(torch.cuda, "default_generators", always(_defaults))

    @for_good.wrap(torch.random, "fork_rng")
    def fork_rng(original: Any, devices: Any = None, *args: Any, **kwargs: Any) -> Any:
        if devices is None and kwargs.get("device_type") in (None, "cuda"):
            devices = _gpus()
        return original(devices, *args, **kwargs)

    _restore_in_checkpoints()


def _cuda_module(index: int) -> Any:
    """`torch.cuda`, for the parts of PyTorch that must take it to be there."""
    return types.SimpleNamespace(
        _initialized=True,
        is_available=always(True),
        device=always(contextlib.nullcontext()),
        get_rng_state=functools.partial(_get_state, index),
        set_rng_state=functools.partial(_set_state, device=index),
    )


def _restore_in_checkpoints() -> None:
    @for_good.wrap(checkpoint, "_infer_device_type")
    def device_type(original: Any, *args: Any) -> Any:
        return original(*args) if first_gpu(tree_leaves(args)) is None else "cuda"

    @for_good.wrap(checkpoint, "_get_device_module")
    def module(original: Any, device: str = "cuda") -> Any:
        return _cuda_module(CurrentGpu.index) if device == "cuda" else original(device)

    @for_good.wrap(checkpoint, "get_device_states")
    def get_states(original: Any, *args: Any) -> Any:
        index = first_gpu(tree_leaves(args))
        return ([], []) if index is None else ([index], [_get_state(index)])

    @for_good.wrap(checkpoint, "set_device_states")
    def set_states(original: Any, devices: Any, states: Any, **_: Any) -> None:
        for index, state in zip(devices, states, strict=True):
            _set_state(state, index)


def track_dtensors() -> None:
    """Have PyTorch's own tracker seed the shards, as it does only on a GPU."""

    @for_good.wrap(_random, "is_rng_supported_mesh", also=[_dispatch])
    def is_supported(original: Any, device_mesh: Any) -> Any:
        return device_mesh.device_type is STAND_IN_TYPE or original(device_mesh)

    for_good.wrap(_random, "_resolve_device")(lambda *_, **__: _default().device)

    @for_good.wrap(_random, "_get_device_handle")
    def handle(original: Any, device_type: str = "cuda") -> Any:
        return _cuda_module(CurrentGpu.index) if device_type == "cuda" else original(device_type)

    for_good.wrap(_random.OffsetBasedRNGTracker, "_get_device_state")(lambda *_: _get_state())
