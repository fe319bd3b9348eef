"""Importing `flash_attn` gives our functions, whether or not it is installed."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final

from ...._torch.frames import imported_by_own_code
from ...._torch.patching import for_good
from . import flash_attn
from .extensions import refuse

_PACKAGE: Final = "flash_attn"
_VERSION: Final = "2.8.3"
_COMPILED: Final = "flash_attn.flash_attn_interface"
_ATTENTION: Final = tuple(name for name in vars(flash_attn) if name.startswith("flash_attn_"))
_MODULES: Final = {
    _PACKAGE: _ATTENTION,
    _COMPILED: _ATTENTION,
    "flash_attn.bert_padding": ("index_first_axis", "pad_input", "unpad_input"),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("apply_rotary_emb",),
    "flash_attn.ops": (),
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.layer_norm": ("layer_norm_fn", "rms_norm_fn"),
}


class _FlashAttnImporter:
    """Of an installed package it replaces the compiled part. The rest is Python and Triton."""

    def __init__(self) -> None:
        self._is_installed = importlib.util.find_spec(_PACKAGE) is not None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES or (self._is_installed and name != _COMPILED):
            return None
        # A library that finds the package goes on to want its metadata and its private parts.
        if name == _PACKAGE and not imported_by_own_code():
            return None
        return ModuleSpec(name, self, is_package=name != _COMPILED)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update({each: getattr(flash_attn, each) for each in _MODULES[name]})
        vars(module)["__version__"] = _VERSION
        if _MODULES[name] is _ATTENTION:
            vars(module)["__getattr__"] = _other_kernel


def _other_kernel(name: str) -> Any:
    """It can be imported, since many scripts never call it."""
    if not name.lstrip("_").startswith(("flash_attn_", "wrapped_flash_attn_")) or name in _COMPILED:
        raise AttributeError(f"the stand-in for flash-attn has no `{name}`")
    return functools.partial(refuse, f"{_PACKAGE}.{name}")


def install() -> None:
    importer = _FlashAttnImporter()
    sys.meta_path.insert(0, importer)

    @for_good.wrap(importlib.util, "find_spec")
    def find_spec(original: Any, name: str, package: str | None = None) -> Any:
        """Whoever asks whether it is installed is told the truth."""
        spec = original(name, package)
        return None if name == _PACKAGE and spec and spec.loader is importer else spec
