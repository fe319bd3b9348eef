"""Loads the integration for a library once the program has imported that library."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final

from .._core.mesh import Mesh
from .._runtime.scope import Scope
from .._torch.patching import Undo, while_checking

_PACKAGE: Final = "spmd_types._integrations"
_waiting: Final[dict[str, str]] = dict(importlib.import_module(_PACKAGE).INTEGRATIONS)

default_meshes: Final[list[Callable[[], Mesh | None]]] = []
"""Integrations' ways to find the mesh that their library has set up."""


def with_default_mesh(scope: Scope) -> Scope:
    found = (find() for find in default_meshes if scope.mesh is None)
    mesh = next(filter(None, found), None)
    return scope if mesh is None else scope.replace(mesh=mesh)


def load_integrations() -> None:
    for library in [library for library in _waiting if library in sys.modules]:
        spec = getattr(sys.modules[library], "__spec__", None)
        if not getattr(spec, "_initializing", False):
            _load(library)


def _load(library: str) -> None:
    integration = _waiting.pop(library, None)
    if integration is not None:
        importlib.import_module(f"{_PACKAGE}.{integration}")


class _ImportWatcher:
    """Sees the libraries that are first imported inside a checked block."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "__dict__") and not isinstance(loader, type):
            execute = loader.exec_module

            def execute_then_load(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                _load(name)

            loader.exec_module = execute_then_load
        return spec


@while_checking.add
def _watch_imports() -> Undo:
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    return lambda: watcher in sys.meta_path and sys.meta_path.remove(watcher)  # type: ignore[func-returns-value]
