"""The module tree of the page, with repeated layers folded."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Final

from ..._core.diagnostics.diagnostic import Diagnostic
from ..._core.diagnostics.verdict import Standing, Verdict
from ..records import Module, Parameter, finding_key
from ..views import View
from .parameters import holders

_MARKS: Final = {Standing.WRONG: "wrong", Standing.UNKNOWN: "unknown"}


def module_tree(view: View, verdict: Verdict, diagnostics: Sequence[Diagnostic]) -> dict[str, Any]:
    """The tree, and the place in it of each row of the verdict and of each finding.

    A place is the number of a node, and perhaps the name of one of its parameters.
    """
    tree = _Tree(view, verdict, diagnostics)
    nodes = list(tree.nodes(None))
    return {
        "tree": nodes,
        "parameterPlaces": {
            row: [tree.numbers[module], name] for (module, name), row in tree.rows.items()
        },
        "findingPlaces": {
            at: [tree.numbers[module], None, module.path] for at, module in tree.layers.items()
        },
    }


class _Tree:
    def __init__(self, view: View, verdict: Verdict, diagnostics: Sequence[Diagnostic]) -> None:
        self._children: dict[Module | None, list[Module]] = collections.defaultdict(list)
        self._sums: dict[Module, collections.Counter[str]] = {}
        self._shapes: dict[Module, object] = {}
        self.numbers = {module: at for at, module in enumerate(view.recording.modules)}
        """A folded copy has the number of the one that is shown."""
        self.rows = holders(view, verdict)
        self._marks = {
            place: _MARKS.get(verdict.parameters[row].standing) for place, row in self.rows.items()
        }
        found_in, keys = view.recording.found_in, map(finding_key, diagnostics)
        self.layers = {at: found_in[key] for at, key in enumerate(keys) if key in found_in}
        self._findings: dict[Module, list[int]] = collections.defaultdict(list)
        for at, module in self.layers.items():
            self._findings[module].append(at)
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
            marks = [self._marks.get((module, name)) for name in module.parameters]
            sent = self._sums[module]["sent"]
            self._shapes[module] = own, inner, sent, marks, self._findings[module]
        return self._shapes[module]

    def nodes(self, parent: Module | None) -> Iterator[dict[str, Any]]:
        def folded_by(module: Module) -> object:
            return self._shape(module) if parent is None or module.name.isdecimal() else module

        for _, run in itertools.groupby(self._children[parent], folded_by):
            yield self._node(list(run))

    def _fold(self, copy: Module, shown: Module) -> None:
        self.numbers[copy] = self.numbers[shown]
        for pair in zip(self._children[copy], self._children[shown], strict=True):
            self._fold(*pair)

    def _node(self, copies: list[Module]) -> dict[str, Any]:
        """Its figures are those of one copy."""
        first, last = copies[0], copies[-1]
        children = list(self.nodes(first))
        for copy in copies[1:]:
            self._fold(copy, first)
        parameters = [
            _parameter(name, each, self._marks.get((first, name)))
            for name, each in first.parameters.items()
        ]
        inner_findings = (at for child in children for at in child["findings"])
        marks = [each["mark"] for each in (*parameters, *children)]
        findings = [*self._findings[first], *inner_findings]
        return {
            "number": self.numbers[first],
            "name": first.name if first.name == last.name else f"{first.name}-{last.name}",
            "kind": first.kind,
            "copies": len(copies),
            "inputs": list((first.inputs or {}).items()),
            "outputs": list((first.outputs or {}).items()),
            "parameters": parameters,
            "children": children,
            "findings": findings,
            "mark": next((mark for mark in _MARKS.values() if mark in marks), None),
            "isSuspect": any(each["isSuspect"] for each in (*parameters, *children)),
            **{name: self._sums[first][name] for name in ("bytes", "seconds", "sent")},
        }


def _parameter(name: str, parameter: Parameter, mark: str | None) -> dict[str, Any]:
    own, given = dict(parameter.value.axes), parameter.at_step.axes if parameter.at_step else ()
    return {
        "name": name,
        "value": parameter.value,
        "bytes": parameter.nbytes,
        "afterBackward": parameter.after_backward,
        "atStep": parameter.at_step,
        "mark": mark,
        "isSuspect": any(kind == "P" != own.get(axis, "P") for axis, kind in given),
    }
