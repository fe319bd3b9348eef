"""A profile's file: versioned, sorted JSON with one line for each tensor."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from .profile import (
    IN_BACKWARD,
    IN_FORWARD,
    LEVELS,
    OF_STAGES,
    TYPES,
    Entry,
    Path,
    Profile,
    Stage,
    Words,
    is_shard,
    join,
)

VERSION: Final = 2
"""It added `S(d)` and stages."""
LARGEST_FILE: Final = 16 << 20
_VERSION_KEY: Final = "spmd-types-profile"
_STAGES: Final = "stages"
_STAGE: Final = re.compile(r"(0|[1-9][0-9]{0,5}) of ([1-9][0-9]{0,5})")
_UNKNOWN: Final = "unknown"
_LOCK_SECONDS: Final = 120
_CONFLICT_MARKER: Final = re.compile(rb"^<{7} ", re.MULTILINE)
_COLLECTIVES: Final = re.compile(r"[a-z_]+( [a-z_]+)*")


class ProfileError(ValueError):
    """A profile cannot be read or written."""


def load(file: str | os.PathLike[str]) -> Profile:
    try:
        if os.path.exists(file) and not os.path.isfile(file):
            raise ValueError("it is not a file")
        with open(file, "rb") as stream:
            return from_json(_parse(stream.read(LARGEST_FILE + 1)))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ProfileError(f"cannot read the profile {os.fspath(file)}: {reason}") from None


def load_to_extend(file: str) -> Profile:
    """What `file` holds so far, once it is seen to be a place that a profile can be written to."""
    folder = os.path.dirname(os.path.realpath(file))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise ProfileError(f"cannot write the profile {file}: there is no writable folder for it")
    return load(file) if os.path.exists(file) or not file else Profile()


def merge_into(file: str, profile: Profile) -> Profile:
    """Add to what `file` holds. A writer that is killed leaves it as it was."""
    filelock = importlib.import_module("filelock")  # Too slow to import for `--help`.
    load_to_extend(file)
    target = os.path.realpath(file)
    folder, name = os.path.split(target)
    try:
        with filelock.FileLock(os.path.join(folder, f".{name}.lock"), timeout=_LOCK_SECONDS):
            merged = join([load_to_extend(file), profile])
            data = dumps(merged).encode()
            if len(data) > LARGEST_FILE:
                raise OSError(f"it would be larger than {LARGEST_FILE >> 20} MiB")
            # The lock makes one name enough, so killed writers leave no pile of drafts.
            _replace(target, os.path.join(folder, f".{name}.new"), data)
    except OSError as error:
        raise ProfileError(f"cannot write the profile {file}: {error.strerror or error}") from None
    return merged


def _replace(target: str, draft: str, data: bytes) -> None:
    try:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
        with open(draft, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if os.path.exists(target):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def dumps(profile: Profile) -> str:
    """In the lowest version that holds it, so that older releases read all that they can."""
    version = 2 if profile.stages or profile.has_shards() else 1
    tree = dict(profile.tree)
    for stage, sections in profile.stages.items():
        tree.setdefault(_STAGES, {}).setdefault(stage.axis, {})[str(stage)] = sections
    lines = [f'"{_VERSION_KEY}": {version}', f'"axes": {json.dumps(sorted(profile.axes))}']
    lines += [f'"{name}": {_text(node, "  ")}' for name, node in sorted(tree.items())]
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"


def _text(node: Any, indent: str) -> str:
    if isinstance(node, frozenset):
        return json.dumps(sorted(node) if len(node) > 1 else next(iter(node), _UNKNOWN))
    inner = indent + "  "
    items = [f"{json.dumps(name)}: {_text(child, inner)}" for name, child in sorted(node.items())]
    if all(isinstance(child, frozenset) for child in node.values()):
        return "{" + ", ".join(items) + "}"
    return f"{{\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}}}"


def _parse(data: bytes) -> Any:
    if len(data) > LARGEST_FILE:
        raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MiB")
    if not data.strip():
        raise ValueError("it is empty")
    if _CONFLICT_MARKER.search(data):
        raise ValueError("it has merge conflict markers; give both versions to `profile merge`")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        what = "it is cut short" if is_cut else "it is not JSON"
        problem = error.msg.removesuffix(" starting at").removesuffix(" at")
        raise ValueError(f"{what}: line {error.lineno}, column {error.colno}: {problem}") from None


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.80} is given twice in one object")
        found[key] = value
    return found


def from_json(document: Any) -> Profile:
    """Raises ValueError, naming the place."""
    if not isinstance(document, Mapping) or _VERSION_KEY not in document:
        raise ValueError(f'it is not a profile: it has no "{_VERSION_KEY}" version')
    version, axes = document[_VERSION_KEY], document.get("axes")
    if type(version) is bool or not (version in (1, 2) or (type(version) is int and version > 0)):
        raise ValueError(f'"{_VERSION_KEY}" must be the number 1 or 2, not {version!r:.40}')
    if version > VERSION:
        raise ValueError(
            f"it has version {version!r:.20}, and this spmd-types reads up to version {VERSION}; "
            "upgrade spmd-types"
        )
    _require_keys(document, [_VERSION_KEY, "axes", _STAGES, *LEVELS], "it")
    if not isinstance(axes, list) or not all(isinstance(axis, str) for axis in axes):
        raise ValueError(f'"axes" must be a list of names, not {axes!r:.80}')
    known = frozenset(axes)
    stages = dict(_read_stages(document.get(_STAGES, {}), known))
    return Profile.of(known, _read_sections(document, known), stages)


def _require_keys(node: Mapping[str, Any], allowed: Sequence[str], subject: str) -> None:
    for key in node:
        if key not in allowed:
            close = difflib.get_close_matches(str(key)[:80], allowed, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{subject} has the unknown key {key!r:.80}{hint}")


def _object(node: Any, path: Path, level: str) -> Mapping[str, Any]:
    if not isinstance(node, Mapping) or not all(isinstance(name, str) for name in node):
        raise ValueError(f"{_place(path)} must be an object keyed by {level}, not {node!r:.80}")
    return node


def _require_axis(name: str, axes: frozenset[str], path: Path) -> None:
    if name not in axes:
        raise ValueError(f'{_place(path)} has the axis {name!r:.80}, which "axes" does not list')


def _read_stages(node: Any, axes: frozenset[str]) -> Iterator[tuple[Stage, list[Entry]]]:
    for axis, stages in _object(node, (_STAGES,), "axis").items():
        _require_axis(axis, axes, (_STAGES,))
        for name, sections in _object(stages, (_STAGES, axis), "stage").items():
            path, numbers = (_STAGES, axis, name), _STAGE.fullmatch(name)
            if numbers is None or int(numbers[1]) >= int(numbers[2]):
                raise ValueError(f"{_place(path)} must name a stage, from '0 of N' to 'N-1 of N'")
            _require_keys(_object(sections, path, "section"), OF_STAGES, _place(path))
            try:
                found = _read_sections(sections, axes)
            except ValueError as error:
                raise ValueError(f"{_place(path)} > {error}") from None
            yield Stage(axis, int(numbers[1]), int(numbers[2])), found


def _read_sections(node: Mapping[str, Any], axes: frozenset[str]) -> list[Entry]:
    sections = [name for name in LEVELS if node.get(name, {}) != {}]
    return [entry for name in sections for entry in _read(node[name], (name,), axes)]


def _read(node: Any, path: Path, axes: frozenset[str]) -> Iterator[Entry]:
    levels = LEVELS[path[0]]
    if len(path) > len(levels):
        yield path, _words(node, path)
        return
    level = levels[len(path) - 1]
    yield path, None
    for name, child in _object(node, path, level).items():
        is_argument = path[0] == "functions" and name.startswith("(") and name.endswith(")")
        if level == "axis" and not is_argument:
            _require_axis(name, axes, path)
        yield from _read(child, (*path, name), axes)


def _words(node: Any, path: Path) -> Words:
    words = node if isinstance(node, list) else [node]
    lists_collectives = path[0] == "functions" and path[-1] in (IN_FORWARD, IN_BACKWARD)
    for word in words:
        if lists_collectives and not (isinstance(word, str) and _COLLECTIVES.fullmatch(word)):
            raise ValueError(f"{_place(path)} must name collectives, not {word!r:.80}")
        is_type = word in (*TYPES, _UNKNOWN) or (isinstance(word, str) and is_shard(word))
        if not (lists_collectives or is_type):
            choices = ", ".join((*TYPES, "S(0) to S(99)", _UNKNOWN))
            raise ValueError(f"{_place(path)} must be one of {choices}, not {word!r:.80}")
    return frozenset(words) - {_UNKNOWN}


def _place(path: Path) -> str:
    return " > ".join(f"{name!r:.80}" for name in path)
