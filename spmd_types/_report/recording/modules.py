"""The module tree, with the types of inputs, outputs, parameters and gradients."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Final

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._checker.autograd.gradients import current_gradient, gradient_of
from ..._checker.events import ModuleCall
from ..._checker.module_paths import only_wraps
from ..._checker.modules import model_around
from ..._runtime.memory import is_leaf
from ..._runtime.tags import is_dtensor
from ..records import Module, Parameter, Use, Value
from .allocations import Allocations
from .costs import size_of
from .tensors import TensorLabels, local_part

_MOST_TENSORS: Final = 12
_MOST_NESTING: Final = 4


class _RecordedCalls(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[ModuleCall, Module]] = []


class Modules:
    def __init__(self, values: TensorLabels, allocations: Allocations) -> None:
        self.all: list[Module] = []
        self._values, self._allocations = values, allocations
        self._known: Any = WeakIdKeyDictionary()
        self._holders: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        """By a parameter's id, since a weak reference to it would break `swap_tensors`."""
        self._running = _RecordedCalls()

    @property
    def current(self) -> Module | None:
        running = self._running.calls
        return running[-1][1] if running else None

    def enter(self, call: ModuleCall) -> None:
        module, args, kwargs = call.module, call.args, call.kwargs
        if module not in self._known:
            root = model_around(module)
            self._add(root, type(root).__name__, self.current)
        record: Module = self._known[module]
        if record.inputs is None:
            code = getattr(module.forward, "__code__", None)
            names = code.co_varnames[1 : code.co_argcount] if code else ()
            named = {names[at] if at < len(names) else str(at): x for at, x in enumerate(args)}
            record.inputs = self._tensors(named | kwargs)
        self._running.calls.append((call, record))

    def leave(self, call: ModuleCall) -> None:
        running = self._running.calls
        if running and running[-1][0] is call:
            _, record = running.pop()
            if not record.outputs:
                self._read_parameters(call.module, record)  # A lazy module has just made them.
                record.outputs = self._tensors(call.result)

    def _add(self, module: nn.Module, name: str, parent: Module | None) -> None:
        if module not in self._known:
            self._known[module] = Module(name, type(module).__name__, parent)
            self.all.append(self._known[module])
        record: Module = self._known[module]
        for child_name, child in module.named_children():
            known = self._known.get(child)
            if known is None:
                self._add(child, child_name, record)
            elif known.parent is None and known not in record.lineage():  # It was called first.
                known.name, known.parent = child_name, record
            if self._known[child].parent is record:
                self._known[child].is_wrapped = only_wraps(module, child_name)
        self._read_parameters(module, record)

    def _tensors(self, tree: Any) -> dict[str, Value]:
        found = itertools.islice(_named_tensors(tree, "", _MOST_NESTING), _MOST_TENSORS)
        return {name: self._values.of(tensor) for name, tensor in found}

    def read_gradients(self, moment: str) -> None:
        """`moment` is the field of `Parameter` to fill."""
        for module, record in list(self._known.items()):
            for name, parameter in self._read_parameters(module, record):
                if (gradient := self._gradient(parameter)) is not None:
                    changes: dict[str, Any] = {moment: gradient}
                    record.parameters[name] = record.parameters[name]._replace(**changes)

    def _read_parameters(self, module: nn.Module, record: Module) -> list[tuple[str, Tensor]]:
        own = module._parameters.items()
        parameters = [(n, p) for n, p in own if p is not None and not nn.parameter.is_lazy(p)]
        for name, parameter in parameters:
            self._allocations.mark(parameter, Use.PARAMETER)
            gradients = record.parameters[name][3:] if name in record.parameters else ()
            value, size = self._values.of(parameter), size_of([local_part(parameter)])
            is_tied = self._is_tied(module, name, parameter)
            record.parameters[name] = Parameter(value, size, is_tied, *gradients)
        return list(parameters)

    def _is_tied(self, module: nn.Module, name: str, parameter: Tensor) -> bool:
        here = weakref.ref(module), name
        reference, first_name = self._holders.setdefault(id(parameter), here)
        holder = reference()
        if holder is None or holder._parameters.get(first_name) is not parameter:
            self._holders[id(parameter)] = here
            return False
        return holder is not module or first_name != name

    def _gradient(self, parameter: Tensor) -> Value | None:
        main = getattr(parameter, "main_grad", None)  # Where Megatron keeps gradients.
        gradient = gradient_of(parameter) if main is None and is_leaf(parameter) else main
        if not isinstance(gradient, Tensor):
            return None
        self._allocations.mark(gradient, Use.GRADIENT)
        if main is None and not is_dtensor(gradient) and current_gradient(parameter) is None:
            return Value(self._values.layout(gradient), remark="unknown")
        return self._values.of(gradient)


def _named_tensors(tree: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif depth and isinstance(tree, (list, tuple)):
        for at, item in enumerate(tree):
            yield from _named_tensors(item, f"{path}[{at}]", depth - 1)
    elif depth and (isinstance(tree, Mapping) or dataclasses.is_dataclass(tree)):
        items = tree if isinstance(tree, Mapping) else getattr(tree, "__dict__", {})
        for key, item in items.items():
            name = getattr(key, "__name__", key)
            yield from _named_tensors(item, f"{path}.{name}" if path else str(name), depth - 1)
