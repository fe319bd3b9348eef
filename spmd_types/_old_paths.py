"""A pickle names the module of each class, so the paths that classes have left still import."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Final

_NOW_AT: Final = {
    "spmd_types._core.errors": "spmd_types._core.diagnostics.errors",
    "spmd_types._core.findings": "spmd_types._core.diagnostics.findings",
    "spmd_types._core.locations": "spmd_types._core.diagnostics.locations",
    "spmd_types._ranks.audit.settings": "spmd_types._audit.settings",
    "spmd_types._rulecheck.report": "spmd_types._compare.rulecheck.report",
}


class OldPaths:
    """For the end of `sys.meta_path`, where it is asked only for modules that do not exist."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "spmd_types" and any(f"{old}.".startswith(f"{name}.") for old in _NOW_AT):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if home := _NOW_AT.get(module.__name__):
            names = vars(importlib.import_module(home))
            vars(module).update({k: v for k, v in names.items() if isinstance(v, type)})
