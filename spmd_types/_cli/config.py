"""`[tool.spmd-types]` in pyproject.toml."""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, TypeAlias

from .._core.diagnostics.codes import CODES
from .._output.formats import FORMATS
from .usage import UsageError, require, suggestion

FAIL_ON: Final = ("error", "warning")
_LARGEST_FILE: Final = 4 << 20


@dataclass(frozen=True)
class CheckConfig:
    """One `[[tool.spmd-types.check]]`. Its paths are relative to `Config.root`."""

    name: str
    world_size: int
    script: str | None = None
    module: str | None = None
    args: tuple[str, ...] = ()
    global_: bool = False
    strict: bool = False
    real: bool = False
    steps: int | None = None
    ranks: tuple[int, ...] | None = None
    profile: str | None = None


@dataclass(frozen=True)
class Config:
    root: Path
    """The folder of the file that was read, or else the working directory."""
    paths: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    per_file_ignores: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    format: str = "text"
    fail_on: str = "error"
    check: tuple[CheckConfig, ...] = ()


def load_config(file: str | None = None) -> Config:
    """Read `file`, or the nearest pyproject.toml that has our table, from here upwards."""
    here = Path.cwd()
    if file is not None:
        config = _read(Path(os.path.abspath(file)))
        if config is None:
            raise UsageError(f"--config: {file} has no [tool.spmd-types] table")
        return config
    for folder in (here, *here.parents):
        if os.path.isfile(folder / "pyproject.toml") and (
            config := _read(folder / "pyproject.toml")
        ):
            return config
        if os.path.exists(folder / ".git"):
            break
    return Config(here)


def _read(path: Path) -> Config | None:
    try:
        with path.open("rb") as stream:
            data = stream.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
            raise ValueError("it is not UTF-8, which TOML requires")
        if b"spmd" not in data:
            return None
        toml = require("tomllib" if sys.version_info >= (3, 11) else "tomli", f"reading {path}")
        tools = toml.loads(data.decode("utf-8-sig")).get("tool")
        if not isinstance(tools, dict):
            return None
        if "spmd_types" in tools:
            raise ValueError("the table is spelled [tool.spmd-types]")
        if "spmd-types" not in tools:
            return None
        return Config(path.parent, **_fields(tools["spmd-types"], "tool.spmd-types", _TOP_KEYS))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: it is not UTF-8, which TOML requires") from None
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


_Reader: TypeAlias = Callable[[Any, str], Any]
"""Takes a TOML value and the dotted name of its key. Raises ValueError."""


def _fields(table: Any, where: str, keys: Mapping[str, _Reader]) -> dict[str, Any]:
    fields = {}
    for key, value in _table(table, where).items():
        if key not in keys:
            hint = suggestion(key, keys) or f"; the keys are {', '.join(keys)}"
            raise ValueError(f"unknown key `{key}` in `{where}`{hint}")
        name = "global_" if key == "global" else key.replace("-", "_")
        fields[name] = keys[key](value, f"{where}.{key}")
    return fields


def _must_be(wanted: str, fits: Callable[[Any], object]) -> _Reader:
    def read(value: Any, where: str) -> Any:
        if not fits(value):
            raise ValueError(f"`{where}` must be {wanted}, not {value!r:.80}")
        return value

    return read


def _one_of(choices: Iterable[str]) -> _Reader:
    listed = list(choices)
    return _must_be("one of " + ", ".join(listed), lambda value: value in listed)


def _list_of(item: _Reader) -> _Reader:
    return lambda value, where: tuple(
        item(each, f"{where}[{at}]") for at, each in enumerate(_list(value, where))
    )


_table = _must_be("a table", lambda value: isinstance(value, dict))
_list = _must_be("a list", lambda value: isinstance(value, list))
_text = _must_be("a string", lambda value: isinstance(value, str) and "\0" not in value)
_flag = _must_be("true or false", lambda value: isinstance(value, bool))
_count = _must_be("a positive integer", lambda value: type(value) is int and value > 0)
_rank = _must_be("a rank", lambda value: type(value) is int and value >= 0)
_codes = _list_of(
    _must_be("a code that `spmd-types explain` lists", lambda v: isinstance(v, str) and v in CODES)
)


def _codes_by_pattern(value: Any, where: str) -> dict[str, tuple[str, ...]]:
    return {key: _codes(codes, f'{where}."{key}"') for key, codes in _table(value, where).items()}


def _check(value: Any, where: str) -> CheckConfig:
    fields = _fields(value, where, _CHECK_KEYS)
    for key in ("name", "world-size"):
        if key not in value:
            raise ValueError(f"`{where}` needs the key `{key}`")
    if ("script" in fields) == ("module" in fields):
        raise ValueError(f"`{where}` needs exactly one of the keys `script` and `module`")
    check = CheckConfig(**fields)
    if check.ranks and max(check.ranks) >= check.world_size:
        raise ValueError(
            f"`{where}.ranks` has {max(check.ranks)}, but `world-size` is {check.world_size}"
        )
    return check


def _checks(value: Any, where: str) -> tuple[CheckConfig, ...]:
    if isinstance(value, dict):
        raise ValueError(f"`{where}` is a list: start each entry with [[{where}]]")
    checks = {}
    for check in _list_of(_check)(value, where):
        if check.name in checks:
            raise ValueError(f"two entries of `{where}` are named `{check.name}`")
        checks[check.name] = check
    return tuple(checks.values())


_CHECK_KEYS: Final[Mapping[str, _Reader]] = {
    "name": _text,
    "world-size": _count,
    "script": _text,
    "module": _text,
    "args": _list_of(_text),
    "global": _flag,
    "strict": _flag,
    "real": _flag,
    "steps": _count,
    "ranks": _list_of(_rank),
    "profile": _text,
}
_TOP_KEYS: Final[Mapping[str, _Reader]] = {
    "paths": _list_of(_text),
    "exclude": _list_of(_text),
    "ignore": _codes,
    "per-file-ignores": _codes_by_pattern,
    "format": _one_of(FORMATS),
    "fail-on": _one_of(FAIL_ON),
    "check": _checks,
}
