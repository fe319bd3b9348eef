"""Helpers for tests: a mesh with no devices behind it, and real ranks on this machine."""

import importlib as _importlib
import typing as _typing

from ._launch.systems import require_fork as _require_fork
from ._runtime.mesh.fake import fake_mesh

if _typing.TYPE_CHECKING:
    from ._compare.reference import assert_matches_reference
    from ._launch.failures import RankDied, RankError, RankTimeout
    from ._launch.pool import RankPool, run
    from ._verify.function import verify

__all__ = [
    "RankDied",
    "RankError",
    "RankPool",
    "RankTimeout",
    "assert_matches_reference",
    "fake_mesh",
    "run",
    "verify",
]

# Loaded on first use, so that `fake_mesh` needs neither them nor cloudpickle.
_HOME_OF = {
    "RankDied": "_launch.failures",
    "RankError": "_launch.failures",
    "RankTimeout": "_launch.failures",
    "RankPool": "_launch.pool",
    "verify": "_verify.function",
    "run": "_launch.pool",
    "assert_matches_reference": "_compare.reference",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOME_OF[name] != "_launch.failures":
        _require_fork(f"`testing.{name}`")
    return getattr(_importlib.import_module(f"{__package__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
