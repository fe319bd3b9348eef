"""Helpers for tests: a mesh with no devices behind it, and real ranks on this machine."""

import importlib as _importlib
import typing as _typing

from ._runtime.fake_mesh import fake_mesh

if _typing.TYPE_CHECKING:
    from ._ranks.failures import RankDied, RankError, RankTimeout
    from ._ranks.pool import RankPool, run
    from ._ranks.reference import assert_matches_reference

__all__ = [
    "RankDied",
    "RankError",
    "RankPool",
    "RankTimeout",
    "assert_matches_reference",
    "fake_mesh",
    "run",
]

# Loaded on first use, so that `fake_mesh` needs neither them nor cloudpickle.
_HOME_OF = {
    "RankDied": "failures",
    "RankError": "failures",
    "RankTimeout": "failures",
    "RankPool": "pool",
    "run": "pool",
    "assert_matches_reference": "reference",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__package__}._ranks.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
