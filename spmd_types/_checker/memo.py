"""What earlier calls came to under the same rules. It is shared by all sessions and threads."""

from __future__ import annotations

from typing import Any, Final

from .._ops import registry
from .._runtime.scope import Scope

_MOST_ENTRIES = 1 << 15

_tables: Final[dict[tuple[Any, ...], dict[Any, Any]]] = {}


def table_for(scope: Scope, watched: bool, ambient: bool) -> dict[Any, Any]:
    """`watched` tables get no shortcuts, so that every op is seen."""
    mesh = scope.mesh
    axes = None if mesh is None else (mesh.axes, mesh.local_axes)
    key = (axes, scope.strict, scope.local, scope.phase, watched, ambient)
    table = _tables.get(key)
    return _tables.setdefault(key, {}) if table is None else table


def remember(scope: Scope, key: Any, value: Any) -> None:
    table = scope.memo
    assert table is not None
    if len(table) >= _MOST_ENTRIES:
        table.clear()
    table[key] = value


def _forget() -> None:
    for table in list(_tables.values()):
        table.clear()


registry.on_change.append(_forget)
