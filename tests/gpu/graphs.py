"""`torch.cuda.CUDAGraph` over CPU tensors, with what matters of CUDA's behaviour.

A capture changes no memory, and aborts if a value is read. A replay runs the same kernels on the
same memory, with no mode, no autograd and no change to a version counter.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from spmd_types._torch.private import DispatchKey

_ON_CPU = torch._C.DispatchKeySet(DispatchKey.CPU)
_capturing = set()


def refuse_in_capture():
    if _capturing:
        raise RuntimeError("operation not permitted when stream is capturing")


@contextlib.contextmanager
def on_the_device():
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield


def _address(x):
    """Another tensor over the same memory. A graph keeps none of the program's own alive."""
    place = x.untyped_storage(), x.storage_offset(), x.shape, x.stride()
    return torch.empty(0, dtype=x.dtype).set_(*place)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


class _Stream(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.contents = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            refuse_in_capture()
        if set(types) - {torch.Tensor}:
            return NotImplemented
        kwargs = kwargs or {}
        with on_the_device():
            self._remember((args, kwargs), lambda storage: storage.clone())
        result = func(*args, **kwargs)
        if not func.is_view and func.namespace != "profiler":
            with on_the_device():
                self._remember(result, lambda storage: storage.clone().fill_(0xFF))
                self.kernels.append(
                    (func, *tree_map_only(torch.Tensor, _address, (args, kwargs, result)))
                )
        return result

    def _remember(self, tree, content):
        for storage in (each.untyped_storage() for each in _tensors(tree)):
            if id(storage) not in self.contents:
                self.contents[id(storage)] = storage, content(storage)


class _Driver(torch._C._CUDAGraph):
    _has_graph_exec = True

    def __new__(cls, keep_graph):
        return (torch._C._CUDAGraph if torch.backends.cuda.is_built() else object).__new__(cls)

    def capture_begin(self, **options):
        self._stream = _Stream()
        self._stream.__enter__()
        _capturing.add(self)

    def capture_end(self):
        _capturing.remove(self)
        self._stream.__exit__(None, None, None)
        with on_the_device():
            for storage, content in self._stream.contents.values():
                storage.copy_(content)

    # Torch 2.14 ends a capture in three calls.
    capture_end_pre = capture_end
    instantiate = capture_end_post = lambda self: None

    def replay(self):
        with on_the_device():
            for func, args, kwargs, outputs in self._stream.kernels:
                if func.namespace == "c10d":
                    tree_leaves(func.redispatch(_ON_CPU, *args, **kwargs))[-1].wait()
                else:
                    results = _tensors(func(*args, **kwargs))
                    for output, result in zip(_tensors(outputs), results, strict=True):
                        output.copy_(result)


class CpuGraph(torch.cuda.CUDAGraph, _Driver):
    """PyTorch's class, which the checker patches, over a driver for the CPU."""


def new_graph(device):
    if torch.device(device).type == "cuda":
        return torch.cuda.CUDAGraph()
    return CpuGraph.__new__(CpuGraph)  # PyTorch's own `__init__` needs CUDA.


@contextlib.contextmanager
def _capture_on_cpu(graph, pool=None, **options):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


@contextlib.contextmanager
def capture(device):
    graph = new_graph(device)
    with (_capture_on_cpu if isinstance(graph, CpuGraph) else torch.cuda.graph)(graph):
        yield graph


def make_graphed(module, sample):
    if sample.is_cuda:
        return torch.cuda.make_graphed_callables(module, (sample,))
    without_effect = dict.fromkeys(("Stream", "stream", "synchronize"), mock.MagicMock())
    on_cpu = {"graph": _capture_on_cpu, "CUDAGraph": lambda: new_graph("cpu")}
    with mock.patch.multiple(torch.cuda, **without_effect, **on_cpu):
        return torch.cuda.make_graphed_callables(module, (sample,), pool=(0, 0))


@contextlib.contextmanager
def side_stream(device):
    """CUDA wants the steps before a capture to run on one."""
    if torch.device(device).type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()
