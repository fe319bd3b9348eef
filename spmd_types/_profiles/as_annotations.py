"""A profile as the annotations that would replace it."""

from __future__ import annotations

import json
import keyword
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Final

from .profile import (
    EACH_RESULT,
    EQUAL,
    IN_BACKWARD,
    IN_FORWARD,
    RESULT,
    WORLD,
    Profile,
    Tree,
    Words,
    anywhere,
    are_rivals,
    joined,
    local,
    only,
    shard,
    sharded_dims,
)

_CLASS_OF_LAYER: Final = re.compile(r"(?<=[\d*]):[^.]*")
_ITEM: Final = re.compile(r"(\w+)((?:\[(?:0|[1-9]\d*|'[\w .-]*')\])*)", re.ASCII)
_UNNAMED_GROUP: Final = re.compile(r"group_\d+|rest")


def as_source(profile: Profile) -> Iterator[str]:
    """Its lines. Names from the file appear only in strings, in comments, or as identifiers."""
    yield "import torch"
    yield "import torch.distributed as dist"
    yield ""
    yield "import spmd_types as spmd"
    yield "from spmd_types import I, P, R, " + ("S, V" if profile.has_shards() else "V")
    if profile.axes - {WORLD}:
        yield ""
        yield "# Axis names need `with spmd.set_current_mesh(device_mesh):`, with checking off too."
        yield "# Without a DeviceMesh, write the process groups in their place."
    if any(map(_UNNAMED_GROUP.fullmatch, profile.axes)):
        yield "# `group_1` is made by the first line that calls new_group, `group_2` by the second."
    for stage, tree in profile.trees():
        where = "" if stage is None else f"Stage {stage} on {_name(stage.axis)}: "
        yield from _tensors(tree, where)
    for function, axes in sorted(profile.section("losses").items()):
        yield from _block(f"{_name(function)}, before backward", _loss(axes))
    for name, versions in sorted(profile.section("functions").items()):
        for version, calls in sorted(versions.items()):
            title = _name(name) + f", as it was at {_name(version)}" * (len(versions) > 1)
            yield from _block(title, _function(name.rpartition(".")[2], calls))


def _tensors(tree: Tree, where: str) -> Iterator[str]:
    buffers = tree.get("buffers", {})
    for owner, patterns in sorted(joined([tree.get("parameters", {}), buffers]).items()):
        lines = _annotate(patterns, buffers.get(owner, ()))
        yield from _block(f"{where}{_name(owner)}, once it is built", lines)
    for function, patterns in sorted(tree.get("variables", {}).items()):
        yield from _block(f"{where}{_name(function)}, once they are made", _variables(patterns))
    for owner, arguments in sorted(tree.get("inputs", {}).items()):
        yield from _block(f"{where}{_name(owner)}, at the start of forward", _inputs(arguments))


def _block(title: str, lines: Iterable[str]) -> list[str]:
    body = list(lines)
    return ["", f"# {title}", *body] if body else []


def _name(text: str) -> str:
    return json.dumps(text)[1:-1]


def _axis(name: str) -> str:
    return "dist.group.WORLD" if name == WORLD else json.dumps(name.strip("()"))


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _letter(words: Words | None) -> str | None:
    word = only(words)
    return "R" if word == EQUAL else word


def _types(axes: Mapping[str, Words], spell: Mapping[str, str] = {}) -> str:
    known = sorted(_letters(axes).items())
    return "{" + ", ".join(f"{spell.get(a) or _axis(a)}: {letter}" for a, letter in known) + "}"


def _letters(axes: Mapping[str, Words]) -> dict[str, str]:
    letters = {axis: letter for axis, words in axes.items() if (letter := _letter(words))}
    return letters | {axis: shard(dim) for axis, dim in sharded_dims(axes).items()}


def _doubts(axes: Mapping[str, Words], has_gradient: bool = False) -> str:
    doubts = []
    for axis, words in sorted(axes.items()):
        if are_rivals(words):
            doubts.append(f"CONFLICT on {_name(axis)}: {' and '.join(sorted(words))}")
        elif not words:
            doubts.append(f"not yet known on {_name(axis)}")
        elif words == {EQUAL} and has_gradient:
            doubts.append(f"R or I on {_name(axis)}: no gradient told them apart")
    return "  # " + "; ".join(doubts) if doubts else ""


def _annotate(patterns: Tree, buffers: Container[str]) -> Iterator[str]:
    written: dict[str, list[str]] = {}
    for pattern, axes in patterns.items():
        general = _CLASS_OF_LAYER.sub("", anywhere(pattern))
        alike = [a for p, a in patterns.items() if _CLASS_OF_LAYER.sub("", anywhere(p)) == general]
        name = general if all(each == axes for each in alike) else _CLASS_OF_LAYER.sub("", pattern)
        written.setdefault(name, []).append(pattern)
    yield "spmd.annotate(model, {"
    # `*` matches dots too, and the last match holds, so longer patterns come later.
    for name in sorted(written, key=lambda name: (name.count("."), name)):
        axes = joined(patterns[pattern] for pattern in written[name])
        doubts = _doubts(axes, has_gradient=written[name][0] not in buffers)
        yield f"    {json.dumps(name)}: {_types(axes)},{doubts}"
    yield "})"


def _variables(patterns: Tree) -> Iterator[str]:
    for pattern, axes in sorted(patterns.items()):
        parts = _ITEM.fullmatch(pattern)
        # A pattern with `*` needs a loop around it.
        start = "" if parts and _is_identifier(parts[1]) else "# "
        line = f"spmd.assert_type({_name(pattern)}, {_types(axes)})"
        yield start + line + _doubts(axes, has_gradient=True)


def _inputs(arguments: Tree) -> Iterator[str]:
    """Those of inner modules follow from these."""
    for key, axes in sorted(arguments.items()):
        argument = _ITEM.fullmatch(key[1:-1]) if key.startswith("(") else None
        if argument and (_is_identifier(argument[1]) or argument[1].isdecimal()):
            name = f"args[{int(argument[1])}]" if argument[1].isdecimal() else argument[1]
            types = {a: frozenset("V") if local(w) == {EQUAL, "V"} else w for a, w in axes.items()}
            yield f"spmd.assert_type({name}{argument[2]}, {_types(types)}){_doubts(types)}"


def _loss(axes: Tree) -> Iterator[str]:
    for axis, words in sorted(axes.items()):
        word = only(words)
        if word in ("P", "V"):
            yield f"loss = spmd.reinterpret(loss, {_axis(axis)}, src=V, dst=P)"
        elif word == "R":
            yield f"loss = spmd.reinterpret(loss, {_axis(axis)}, src=R, dst=P, expert_mode=True)"
        elif word == "I":
            yield f"spmd.assert_type(loss, {{{_axis(axis)}: I}})"
        elif doubts := _doubts({axis: words}):
            yield doubts.lstrip()


def _function(name: str, calls: Tree) -> Iterator[str]:
    axes = joined(calls.values())
    slots = {
        axis: {slot: w for slot, w in each.items() if slot not in (IN_FORWARD, IN_BACKWARD)}
        for axis, each in axes.items()
    }
    names = {slot for each in slots.values() for slot in each}
    inputs = sorted(slot for slot in names if slot.partition(".")[0] != RESULT)
    groups = [axis.strip("()") for axis in slots if axis.startswith("(")]
    is_certain = all(only(words) for each in slots.values() for words in each.values())
    is_plain = all(map(_is_identifier, (name, *groups, *(each.lstrip("*") for each in inputs))))
    has_one_form = all(each.keys() == axes.keys() for each in calls.values())
    header = f"class {name}(torch.autograd.Function):"
    if not (is_plain and is_certain and has_one_form and (inputs or not slots)):
        yield from _described(calls)
    elif not slots:
        yield from ("@spmd.register_local_autograd_function", f"{header} ...")
    elif len(slots) == len(inputs) == 1 and names == {*inputs, RESULT} and "*" not in inputs[0]:
        ((axis, types),) = slots.items()
        src, dst = (_letters({axis: types[slot]})[axis] for slot in (inputs[0], RESULT))
        yield f"@spmd.typed_collective({_axis(axis)}, src={src}, dst={dst})"
        yield f"{header} ..."
    else:
        yield header
        yield from _hook(slots, inputs, groups, sorted(names - {*inputs}))


def _hook(slots: Tree, inputs: list[str], groups: list[str], results: list[str]) -> Iterator[str]:
    spell = {f"({group})": group for group in groups}

    def types(slot: str) -> str:
        on_axes = {axis: each[slot] for axis, each in slots.items() if slot in each}
        # In local mode, shares are V until they are summed.
        return _types({a: frozenset("V") if w == {"P"} else w for a, w in on_axes.items()}, spell)

    names = [each.lstrip("*") for each in inputs]
    yield "    @staticmethod"
    yield f"    def spmd_typecheck(result, /, *, {', '.join(dict.fromkeys([*names, *groups]))}):"
    for name, slot in zip(names, inputs, strict=True):
        yield f"        spmd.assert_type({name}, {types(slot)})"
    first = names[0] + "[0]" * inputs[0].startswith("*")
    yield f"        # On other axes, it is taken to be like `{first}`."
    for slot in results:
        index = slot.partition(".")[2]
        result = f"result[{int(index)}]" if index.isdecimal() else "result"
        if slot == EACH_RESULT:
            yield "        for each in filter(torch.is_tensor, result):"
            yield f"            spmd.assert_local_type_like(each, {first}, {types(slot)})"
            continue
        yield f"        spmd.assert_local_type_like({result}, {first}, {types(slot)})"


def _described(calls: Tree) -> Iterator[str]:
    yield "# It needs a `spmd_typecheck` of your own. This was seen:"
    for call, axes in sorted(calls.items()):
        yield f"#   apply({_name(call)}){'' if axes else ' is local'}"
        for axis, slots in sorted(axes.items()):
            shown = (f"{_name(slot)}: {_words(slot, w)}" for slot, w in sorted(slots.items()))
            yield f"#     on {_name(axis)}, {', '.join(shown)}"


def _words(slot: str, words: Words) -> str:
    if are_rivals(words) and slot not in (IN_FORWARD, IN_BACKWARD):
        return f"CONFLICT of {' and '.join(sorted(words))}"
    return " or ".join(sorted(words)) or "not yet known"
