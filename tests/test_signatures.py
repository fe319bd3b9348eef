"""No public signature has `Any`. That ordinary uses pass mypy is held by `typed_program.py`."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
from typing_extensions import get_overloads

import spmd_types as spmd
from spmd_types._core.diagnostics.findings import Findings, Summary, Unverified

MODULES = ("", ".checker", ".runtime", ".rules", ".rulecheck", ".testing", ".types")


def annotations_of(value):
    """Those of a function, of a class and its public members, or of an alias."""
    if inspect.isclass(value) and not hasattr(value, "__origin__"):
        for cls in value.__mro__:
            if cls.__module__.startswith("spmd_types"):
                yield from (t for n, t in inspect.get_annotations(cls).items() if is_public(n))
                for name, member in vars(cls).items():
                    function = getattr(member, "fget", getattr(member, "__func__", member))
                    if is_public(name) and inspect.isfunction(function):
                        yield from annotations_of(function)
    elif inspect.isfunction(value):
        for each in (value, *get_overloads(value)):
            yield from inspect.get_annotations(inspect.unwrap(each)).values()
    elif hasattr(value, "__args__"):
        yield value


def is_public(name):
    return not name.startswith("_") or name.endswith("__")


def with_any(values):
    found = {name: list(map(str, annotations_of(value))) for name, value in values.items()}
    return [name for name, texts in found.items() if re.search(r"\bAny\b", " ".join(texts))]


@pytest.mark.parametrize("path", MODULES)
def test_no_public_signature_has_any(path):
    module = importlib.import_module(f"spmd_types{path}")
    assert with_any({name: getattr(module, name) for name in module.__all__}) == []


def test_nor_has_what_they_return():
    returned = (Findings, Summary, Unverified, type(spmd.typecheck()), type(spmd.no_typecheck()))
    assert with_any({cls.__name__: cls for cls in returned}) == []
    assert not re.search(r"\bAny\b", Path(spmd.__file__).with_suffix(".pyi").read_text())


def test_any_is_noticed():
    class Box:
        __module__ = "spmd_types"

        @property
        def value(self) -> "list[Any]": ...  # noqa: F821

    assert with_any({"Box": Box, "function": Box.value.fget}) == ["Box", "function"]
