"""The module tree of the page, with repeated layers folded."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from ..records import Module, Parameter
from ..views import View


def module_tree(view: View) -> list[dict[str, Any]]:
    return list(_Tree(view).nodes(None))


class _Tree:
    def __init__(self, view: View) -> None:
        self._children: dict[Module | None, list[Module]] = collections.defaultdict(list)
        self._sums: dict[Module, collections.Counter[str]] = {}
        self._shapes: dict[Module, object] = {}
        for module in view.recording.modules:
            self._children[module.parent].append(module)
            self._sums[module] = collections.Counter()
        for module in view.recording.modules:
            own = (each.nbytes for each in module.parameters.values() if not each.is_tied)
            self._add(module, {"bytes": sum(own)})
        for at in view.shown:
            event, (start, end) = view.events[at], view.times[at]
            if event.call.module is not None:
                sent = event.nbytes if event.group else 0
                self._add(event.call.module, {"seconds": end - start, "sent": sent})

    def _add(self, module: Module, amounts: dict[str, Any]) -> None:
        for each in module.lineage():
            self._sums[each].update(amounts)

    def _shape(self, module: Module) -> object:
        """Equal for modules that would be shown alike, but for their names."""
        if module not in self._shapes:
            inner = [(child.name, self._shape(child)) for child in self._children[module]]
            own = module.kind, module.inputs, module.outputs, module.parameters
            self._shapes[module] = own, inner, self._sums[module]["sent"]
        return self._shapes[module]

    def nodes(self, parent: Module | None) -> Iterator[dict[str, Any]]:
        def folded_by(module: Module) -> object:
            return self._shape(module) if parent is None or module.name.isdecimal() else module

        for _, run in itertools.groupby(self._children[parent], folded_by):
            yield self._node(list(run))

    def _node(self, copies: list[Module]) -> dict[str, Any]:
        """Its figures are those of one copy."""
        first, last = copies[0], copies[-1]
        children = list(self.nodes(first))
        parameters = [_parameter(name, each) for name, each in first.parameters.items()]
        return {
            "name": first.name if first.name == last.name else f"{first.name}-{last.name}",
            "kind": first.kind,
            "copies": len(copies),
            "inputs": list((first.inputs or {}).items()),
            "outputs": list((first.outputs or {}).items()),
            "parameters": parameters,
            "children": children,
            "isSuspect": any(each["isSuspect"] for each in (*parameters, *children)),
            **{name: self._sums[first][name] for name in ("bytes", "seconds", "sent")},
        }


def _parameter(name: str, parameter: Parameter) -> dict[str, Any]:
    own, given = dict(parameter.value.axes), parameter.at_step.axes if parameter.at_step else ()
    return {
        "name": name,
        "value": parameter.value,
        "bytes": parameter.nbytes,
        "afterBackward": parameter.after_backward,
        "atStep": parameter.at_step,
        "isSuspect": any(kind == "P" != own.get(axis, "P") for axis, kind in given),
    }
