"""With this folder on PYTHONPATH, backward runs on one of autograd's own threads, as on a GPU.

Such a thread has PyTorch's thread-local state, but neither Python's nor the caller's frames. On a
CPU the engine uses one only for a pass that is nested over 60 deep, so each pass is nested so.
`pytest --backward-thread` sets this up.
"""

import importlib.util
import sys
import threading

# A GPU has no Python frames here, so these must pass for PyTorch's.
__name__ = "torch.autograd.worker"


class EngineWithThread:
    def __init__(self, torch):
        self._bindings, self._engine = torch._C, torch.autograd.Variable._execution_engine
        self._seed = torch.zeros(())
        self._root = torch.zeros((), requires_grad=True).clone()
        self._root.grad_fn.register_prehook(self._descend)
        self._busy = threading.Lock()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        # These would take our own two tensors for theirs.
        bindings = self._bindings
        is_traced = bindings._are_functorch_transforms_active() or bindings._get_dispatch_mode(
            bindings._TorchDispatchModeKey.FAKE
        )
        seeds = [each for each in (args[1] if args[1:] else ()) if each is not None]
        is_batched = any(map(bindings._functorch.is_legacy_batchedtensor, seeds))
        if is_traced or is_batched or not self._busy.acquire(blocking=False):
            return self._engine.run_backward(*args, **kwargs)
        self._call = call = {"thread": threading.get_ident(), "args": args, "kwargs": kwargs}
        try:
            self._descend()
            if "error" in call:
                raise call["error"]
            return call["result"]
        finally:
            call.clear()
            self._busy.release()

    def _descend(self, *_):
        call, run = self._call, self._engine.run_backward
        if threading.get_ident() == call["thread"]:
            run((self._root,), (self._seed,), True, False, (), True, True)
        else:
            try:
                call["result"] = run(*call["args"], **call["kwargs"])
            except BaseException as error:
                call["error"] = error
        return (None,)


def install(torch):
    torch.autograd.Variable._execution_engine = EngineWithThread(torch)


class AfterTorchLoads:
    """Some commands are tested for not loading it."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda torch: (execute(torch), install(torch))
        return spec


if "torch" in sys.modules:
    install(sys.modules["torch"])
else:
    sys.meta_path.insert(0, AfterTorchLoads())
