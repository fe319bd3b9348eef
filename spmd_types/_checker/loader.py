"""Loads the integration for a library once the program has imported that library."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final

from .._torch.patching import Original, Patches, Undo, while_checking
from .events import Observer, of_integrations
from .modules import module_events_for

_PACKAGE: Final = "spmd_types._integrations"
_integrations: Final[dict[str, str]] = importlib.import_module(_PACKAGE).INTEGRATIONS
_waiting: Final[dict[str, list[Callable[[ModuleType], object]]]] = {
    library: [] for library in _integrations
}


def after_import(library: str, change: Callable[[ModuleType], object]) -> None:
    """Call `change` once the library has been imported and checking has begun."""
    _waiting.setdefault(library, []).append(change)


def observe_every_run(observer: Observer) -> None:
    """For an integration's observer. It belongs to no block, so it is never entered or left."""
    of_integrations.add(observer)

    @while_checking.add
    def hear_modules() -> Undo:
        stack = contextlib.ExitStack()
        stack.enter_context(module_events_for([observer]))
        return stack.close


def load_integrations() -> None:
    for library in [library for library in _waiting if library in sys.modules]:
        spec = getattr(sys.modules[library], "__spec__", None)
        if not getattr(spec, "_initializing", False):
            _load(library)


def _load(library: str) -> None:
    changes = _waiting.pop(library, None)
    if changes is not None and library in _integrations:
        importlib.import_module(f"{_PACKAGE}.{_integrations[library]}")
    for change in changes or ():
        change(sys.modules[library])


class _ImportWatcher:
    """Sees the libraries that are first imported inside a checked block."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        finders = [finder for finder in sys.meta_path if not isinstance(finder, _ImportWatcher)]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "__dict__") and not isinstance(loader, type):
            _load_after_executing(loader, name)
        return spec


def _load_after_executing(loader: object, library: str) -> None:
    patches, until_executed = Patches(), contextlib.ExitStack()

    @patches.wrap(loader, "exec_module")
    def execute_then_load(execute: Original, module: ModuleType) -> None:
        until_executed.close()
        execute(module)
        _load(library)

    until_executed.enter_context(patches.applied())


@while_checking.add
def watch_imports() -> Undo:
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    return lambda: watcher in sys.meta_path and sys.meta_path.remove(watcher)  # type: ignore[func-returns-value]
