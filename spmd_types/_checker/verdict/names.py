"""The names of trained parameters. Each is searched for once, and kept on its trail."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..._runtime.naming import all_root_modules, modules_on_stack, user_variables, variable_holding
from ..module_paths import only_wraps, paths_in
from .ledger import Ledger
from .trails import Trail, known_trail


def name_for(trail: Trail, ledger: Ledger, otherwise: str) -> str:
    """Its path in its model, free of wrappers, or else the variable that holds it."""
    if trail.name is None and trail.is_parameter and ledger.searched_in != ledger.passes:
        ledger.searched_in = ledger.passes
        _name_in_models(ledger)
    if trail.name is None:
        trail.name = next((name for name, x in _variables() if known_trail(x) is trail), otherwise)
    return trail.name


def _name_in_models(ledger: Ledger) -> None:
    roots = [*all_root_modules(), *modules_on_stack()[:1]]
    held = [(root, list(_unnamed_in(root, ledger))) for root in roots]
    models: list[tuple[nn.Module, dict[Trail, str]]] = []
    taken: set[Trail] = set()
    for root, found in sorted(held, key=lambda each: -len(each[1])):
        # Of tied weights, the first name is kept.
        if paths := {trail: path for trail, path in reversed(found) if trail not in taken}:
            models.append((root, paths))
            taken.update(paths)
    for root, paths in models:
        prefix = f"{_label(root)}." if len(models) > 1 else ""
        for trail, path in paths.items():
            trail.name = prefix + path


def _unnamed_in(root: nn.Module, ledger: Ledger) -> Iterator[tuple[Trail, str]]:
    while (inner := root._modules.get("module")) is not None and only_wraps(root, "module"):
        root = inner
    for path, module in paths_in(root):
        for name, parameter in module._parameters.items():
            trail = None if parameter is None else known_trail(parameter)
            if trail and trail.name is None and trail.seen and trail.seen[0] is ledger.token:
                yield trail, f"{path}.{name}".lstrip(".")


def _label(root: nn.Module) -> str:
    layers = [module for path, module in paths_in(root) if not path]
    return next(filter(None, map(variable_holding, layers)), type(layers[-1]).__name__)


def _variables() -> Iterator[tuple[str, Any]]:
    """The user's tensors, and then those in the user's lists, dicts and objects."""
    variables = [each for scope in user_variables() for each in scope if each[0].isidentifier()]
    items: list[tuple[str, Any]] = []
    for name, value in variables:
        if type(value) in (list, tuple, dict):
            pairs = value.items() if type(value) is dict else enumerate(value)
            items += [(f"{name}[{key!r}]", x) for key, x in pairs if issubclass(type(x), Tensor)]
        elif not issubclass(type(value), (type, ModuleType, Tensor)):
            with contextlib.suppress(AttributeError):
                held = object.__getattribute__(value, "__dict__")  # This wakes no lazy proxy.
                items += [(key, x) for key, x in held.items() if issubclass(type(x), Tensor)]
    yield from ((name, x) for name, x in variables if issubclass(type(x), Tensor))
    yield from items
