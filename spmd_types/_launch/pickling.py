"""Pickling for another process: by import path where there is one, and by value otherwise."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import re
import sys
import threading
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from .._runtime import control
from .._runtime.functions import registry

_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
# cloudpickle's list of modules to pickle by value is process-wide.
_registry_lock = threading.RLock()


def dumps(value: object) -> bytes:
    try:
        return _dumps(value, tests_by_value=True)
    except (TypeError, pickle.PicklingError):
        # A test module's globals may hold what only an import can make, such as a custom op.
        return _dumps(value, tests_by_value=False)


def _dumps(value: object, tests_by_value: bool) -> bytes:
    file = io.BytesIO()
    with _registry_lock, contextlib.ExitStack() as cleanup:
        pickler = _Pickler(file, cleanup, tests_by_value)
        pickler.dump(value)
        while pickler.sequels:
            pickler.dump(pickler.sequels.pop())
    return file.getvalue()


def loads(data: bytes) -> Any:
    file = io.BytesIO(data)
    unpickler = pickle.Unpickler(file)
    value = unpickler.load()
    while file.tell() < len(data):
        function, *args = unpickler.load()
        function(*args)
    return value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, cleanup: contextlib.ExitStack, tests_by_value: bool
    ) -> None:
        super().__init__(file)
        self._cleanup, self._tests_by_value = cleanup, tests_by_value
        self.sequels: list[tuple[Any, ...]] = []
        """Calls that restore what a definition's module did, which a copy by value lacks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # A notebook's cells are known only to linecache.
            source: Any = linecache.cache.get(value.co_filename, ())
            if len(source) == 4 and source[1] is None:
                self.sequels.append((_remember_source, value.co_filename, source))
            # cloudpickle may drop the file's name, which tracebacks and diagnostics need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, BaseException) and not _rebuilds_itself(value):
            return _new_exception, (type(value), value.args), vars(value)
        # pytest's outcomes claim to be builtins.
        outcomes = sys.modules.get("_pytest.outcomes")
        name = value.__name__ if isinstance(value, type) else ""
        if name and getattr(outcomes, name, None) is value:
            return _attribute, ("_pytest.outcomes", name)
        if isinstance(value, type | FunctionType):
            self._consider(sys.modules.get(value.__module__))
            self.sequels += _declarations_of(value)
        elif isinstance(value, ModuleType):
            # cloudpickle refuses subclasses, such as `torch.ops` and `torch.backends.cudnn`.
            name = value.__name__
            if type(value) is not ModuleType and sys.modules.get(name) is value:
                return importlib.import_module, (name,)
            self._consider(value)
        return super().reducer_override(value)

    def _consider(self, module: ModuleType | None) -> None:
        spec = getattr(module, "__spec__", None)
        # One with no spec was made at run time: by an extension, or by a notebook or a test.
        file = "" if spec is None else spec.origin
        if module is None or file is None or (file and not file.endswith(".py")):
            return
        name = module.__name__
        if (
            name == "__main__"
            or sys.modules.get(name) is not module
            or name in cloudpickle.list_registry_pickle_by_value()
        ):
            return
        # By value, a test keeps pytest's rewritten asserts, and its module is not run again.
        is_test = "@pytest_ar" in vars(module) and _TEST_FILE.fullmatch(os.path.basename(file))
        if (is_test and self._tests_by_value) or not _is_importable(name, file, tuple(sys.path)):
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


@functools.lru_cache(maxsize=1024)
def _is_importable(name: str, file: str, path: tuple[str, ...]) -> bool:
    """Whether a fresh interpreter, with `path` as its `sys.path`, would find `name` in `file`."""
    package = name.partition(".")[0]
    for finder in sys.meta_path:
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            homes = spec.submodule_search_locations or [spec.origin or ""]
            real = os.path.join(os.path.realpath(file), "")
            inside = (real.startswith(os.path.join(os.path.realpath(home), "")) for home in homes)
            return not file or any(inside)
    return False


def _declarations_of(value: Any) -> list[tuple[Any, ...]]:
    calls: list[tuple[Any, ...]] = []
    if isinstance(value, FunctionType):
        if registry.is_local_hook(value):
            calls.append((registry.register_local_backward_hook, value))
        if id(value.__code__) in control.unchecked_code:
            calls.append((control.register_no_typecheck, value))
        return calls
    if value in registry.registered_functions:
        calls.append((registry.register_autograd_function, value))
    if value in registry.local_functions:
        calls.append((registry.register_local_autograd_function, value))
    if value in registry.decompositions:
        reference = registry.decompositions[value]
        calls.append((registry.register_decomposition, value, reference))
    return calls


def _remember_source(file: str, source: Any) -> None:
    linecache.cache[file] = source


def _rebuilds_itself(error: BaseException) -> bool:
    """By default an exception is rebuilt from `args`, which a custom `__init__` may not take."""
    kind = type(error)
    return kind.__reduce__ is not BaseException.__reduce__ or not isinstance(
        kind.__init__, FunctionType
    )


def _new_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
