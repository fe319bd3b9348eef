"""Running ops on dataless tensors: a meta kernel gives the shapes, once for each kind of call.

Values that are cheap and steer programs stay real: indices, lengths, masks and small constants.
Weights, random floats, large tensors and all that is computed from them are dataless.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.diagnostics.findings import UnverifiedKind
from .._runtime.scope import unverified
from .._script.stubs.kernels.extensions import needs_gpu, refuse
from .._script.stubs.moves import Kernel, Kernels, natively
from .._torch.private import DispatchKey, Generator
from .dataless import (
    CPU,
    dataless_storage,
    dataless_tensor,
    forget_values,
    guess_for,
    is_dataless,
    placeholder,
)
from .loops import note_placeholder

MOST_REAL_FLOATS: Final = 1 << 12
MOST_REAL_INTEGERS: Final = 1 << 20

_MOST_REMEMBERED: Final = 100_000
_META: Final = torch.device("meta")
_aten: Final = torch.ops.aten
_KEEPS_TRUTH: Final = (_aten.any, _aten.all, _aten._is_any_true, _aten._is_all_true)
_EXTREMES: Final = (_aten.max.default, _aten.min.default)
_NATIVE: Final = (_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes)

_Arguments = Sequence[Any]


class _TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int


class _ReturnedOperand(NamedTuple):
    """A result that is one of the call's own tensors."""

    at: int


class _KernelPlan(NamedTuple):
    results: Any
    resized: tuple[tuple[int, _TensorLayout], ...]
    is_cheap: bool
    """Whether to compute it, if the operands have values."""
    is_plain: bool
    """Whether the op only makes one new tensor, which cannot be read as a truth value."""


class NoDevices(Kernels):
    """Hands collectives to `communicate`, and unless `real`, computes next to nothing."""

    def __init__(self, communicate: Kernel, real: bool) -> None:
        super().__init__()
        self._communicate, self.real = communicate, real

    def choose(self, func: Any) -> Kernel:
        if isinstance(func, torch._ops.HigherOrderOperator):
            return self._opened(func.py_kernels[DispatchKey.CompositeExplicitAutograd])
        name, has = func.name(), func.has_kernel_for_dispatch_key
        if func.namespace == "c10d":
            return self._communicate
        if has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU):
            return self._opened(
                functools.partial(func._op_dk, DispatchKey.CompositeImplicitAutograd)
            )
        if has(DispatchKey.CompositeExplicitAutograd) and (
            func.namespace in ("_c10d_functional", "fsdp") or name.startswith("aten::_foreach_")
        ):
            return self._opened(
                functools.partial(func._op_dk, DispatchKey.CompositeExplicitAutograd)
            )
        if self.real and needs_gpu(func):
            refuse(name)
        packet = func.overloadpacket
        if packet is _aten._amp_foreach_non_finite_check_and_unscale_ and not self.real:
            return lambda *_: None  # No overflow is found.
        only_views = func.is_view or packet in _NATIVE or torch.Tag.inplace_view in func.tags
        if self.real or func.namespace == "profiler" or (only_views and "resize" not in name):
            return natively
        return _Conversion(func) if packet is _aten._to_copy else _PlannedOp(func)

    def _opened(self, body: Callable[..., Any]) -> Kernel:
        return lambda func, args, kwargs: self.look_inside(body, args, kwargs)


class _PlannedOp:
    """One op, with the plans of the calls seen so far."""

    def __init__(self, func: Any) -> None:
        name, schema, tags = func.overloadpacket.__name__, func._schema, func.tags
        self._plans: dict[Any, _KernelPlan] = {}
        self._written = [
            (at, argument.name)
            for at, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        is_aten = func.namespace == "aten"
        self._reads = not (is_aten and (name.endswith("_like") or name.startswith("new_")))
        self._is_empty = is_aten and "empty" in name.split("_")
        self._invents = self._is_empty or torch.Tag.nondeterministic_seeded in tags
        self._is_pointwise = torch.Tag.pointwise in tags
        self._keeps_truth = func.overloadpacket in _KEEPS_TRUTH
        self._is_extreme = func in _EXTREMES
        self._is_logic = is_aten and name.startswith(("bitwise_", "logical_"))
        self._gives_number = torch.Tag.data_dependent_output in tags
        self._needs_gpu = needs_gpu(func)
        self._is_index = func is _aten.index.Tensor
        self._is_dynamic = torch.Tag.dynamic_output_shape in tags and not self._is_index

    def __call__(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        if self._is_index and is_dataless(args[0]):
            args = (args[0], [each for index in args[1] for each in _without_mask(index)])
        tensors: list[Tensor] = []
        key = self._key(args, tensors)
        if kwargs:
            key += self._key(kwargs.values(), tensors), *kwargs
        has_values = not (self._needs_gpu or (self._reads and any(map(is_dataless, tensors))))
        plan = self._plans.get(key)
        if plan and plan.is_plain and not has_values:
            return dataless_tensor(*plan.results)
        if has_values and (self._written or self._gives_number or self._is_dynamic):
            return func(*args, **kwargs)
        if self._gives_number:
            note_placeholder()
            return func(*tree_map_only(Tensor, placeholder, args), **kwargs)
        if plan is None:
            device = kwargs.get("device")
            if device == _META or (device is None and any(t.is_meta for t in tensors[:1])):
                return func(*args, **kwargs)
            try:
                plan = self._plan(func, args, kwargs, tensors)
            except Exception as error:
                if has_values:
                    return func(*args, **kwargs)
                if not (self._is_dynamic or _lacks_kernel(error)):
                    raise
                if self._needs_gpu:
                    refuse(func.name())
                return self._on_placeholders(func, args, kwargs)
            if len(self._plans) >= _MOST_REMEMBERED:
                self._plans.clear()
            self._plans[key] = plan
        if has_values and plan.is_cheap:
            result = func(*args, **kwargs)
            return result.zero_() if self._is_empty else result
        for at, layout in plan.resized:
            tensors[at].set_(dataless_storage(layout.size), 0, layout.shape, layout.strides)
        # Flags are combined and reduced to end a loop, as in text generation.
        flag = None if has_values else self._flag(func, args, kwargs)
        for target in self._targets(args, kwargs) if self._written else ():
            forget_values(target)
        is_one = type(plan.results) is _TensorLayout
        result = dataless_tensor(*plan.results) if is_one else _build(plan.results, tensors)
        is_truth = is_one and plan.results.dtype is torch.bool
        if flag is not None:
            forget_values(result, flag)
        elif is_truth and not has_values and (self._is_pointwise or self._keeps_truth):
            # So that `isfinite(loss)` holds, and `isnan(x).any()` does not.
            samples = tree_map_only(Tensor, placeholder, args)
            guess = samples[0] if self._keeps_truth else func(*samples, **kwargs)
            forget_values(result, bool(guess))
        return result

    def _flag(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> bool | None:
        """What the result reads as, if this op only passes on or combines truth values."""
        if self._is_extreme:
            return bool(placeholder(args[0]))
        if kwargs or not self._is_logic or all(getattr(x, "dtype", 0) != torch.bool for x in args):
            return None

        def sample(tensor: Tensor) -> Tensor:
            return placeholder(tensor) if is_dataless(tensor) else tensor.any().to(tensor.dtype)

        return bool(func(*tree_map_only(Tensor, sample, args)))

    def _key(self, values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
        key: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is int:
                key.append(value)
            elif kind is Tensor or isinstance(value, Tensor):
                tensors.append(value)
                strides = value.stride() if value.layout is torch.strided else None
                key += value.shape, strides, value.dtype, value.is_meta
            elif kind is list or kind is tuple:
                key.append(self._key(value, tensors))
            elif kind is Generator or (kind is float and self._is_pointwise):
                key.append(kind)
            else:
                key += kind, (id(value) if kind is torch.ScriptObject else value)
        return tuple(key)

    def _targets(self, args: _Arguments, kwargs: dict[str, Any]) -> list[Tensor]:
        targets: list[Tensor] = []
        for at, name in self._written:
            given = args[at] if at < len(args) else kwargs.get(name)
            targets += [given] if isinstance(given, Tensor) else given or ()
        return targets

    def _plan(
        self, func: Any, args: _Arguments, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> _KernelPlan:
        metas: list[Tensor] = []

        def on_meta(tensor: Tensor) -> Tensor:
            shape, strides = tensor.shape, tensor.stride()
            metas.append(torch.empty_strided(shape, strides, dtype=tensor.dtype, device=_META))
            return metas[-1]

        if any(t.layout is not torch.strided for t in tensors):
            raise NotImplementedError
        args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            kwargs = {**kwargs, "device": _META}
        result = func(*args, **{k: v for k, v in kwargs.items() if k != "pin_memory"})
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if any(each.layout is not torch.strided for each in outputs):
            raise NotImplementedError
        own = (
            {id(meta): _ReturnedOperand(at) for at, meta in enumerate(metas)}
            if self._written
            else {}
        )
        results = tree_map_only(Tensor, lambda out: own.get(id(out)) or _layout(out), result)
        resized = [(at, _layout(m)) for at, m in enumerate(metas) if m.shape != tensors[at].shape]
        is_number = type(results) is _TensorLayout and results.dtype is not torch.bool
        is_plain = is_number and not (self._written or self._is_extreme or self._is_logic)
        return _KernelPlan(results, tuple(resized), all(map(self._is_cheap, outputs)), is_plain)

    def _is_cheap(self, output: Tensor) -> bool:
        if output.is_floating_point() or output.is_complex():
            return output.numel() <= (1 if self._invents else MOST_REAL_FLOATS)
        return output.numel() <= MOST_REAL_INTEGERS

    def _on_placeholders(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        """For an op whose shapes depend on values, or that has no meta kernel."""
        reason = f"the shape of `{func.overloadpacket.__name__}` comes from placeholder values"
        note_placeholder(reason)
        targets = self._targets(args, kwargs)
        stand_ins: dict[int, Tensor] = {}

        def filled(tensor: Tensor) -> Tensor:
            if not is_dataless(tensor):
                return tensor
            stand_in = placeholder(tensor).expand(tensor.shape).contiguous()
            stand_ins[id(stand_in)] = tensor
            return stand_in

        def emptied(output: Tensor) -> Tensor:
            if targets and id(output) in stand_ins:
                return stand_ins[id(output)]
            if output.layout is torch.strided and not self._is_cheap(output):
                return dataless_tensor(*_layout(output))
            return output

        if func is _aten.bincount.default and is_dataless(args[0]) and len(args) > 2 and args[2]:
            # Were all in one bin, most ranks' experts would get no token, and so no gradient.
            args = (torch.arange(args[0].numel(), device=CPU) % args[2], *args[1:])
        args, kwargs = tree_map_only(Tensor, filled, (args, kwargs))
        return tree_map_only(Tensor, emptied, func(*args, **kwargs))


class _Conversion(_PlannedOp):
    """A move between devices keeps the values that there are, but for those of large weights."""

    def __call__(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        source = args[0]
        if kwargs.get("dtype") not in (None, source.dtype) or source.is_meta:
            return super().__call__(func, args, kwargs)
        if is_dataless(source):
            result = super().__call__(func, args, kwargs)
            if not result.is_meta:
                forget_values(result, guess_for(source))
            return result
        if source.is_floating_point() and source.numel() > MOST_REAL_INTEGERS:
            return super().__call__(func, args, kwargs)
        return func(*args, **kwargs)


def _lacks_kernel(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, NotImplementedError) or "meta tensor" in text or "fake impl" in text


def _without_mask(index: Tensor | None) -> Sequence[Tensor | None]:
    """The indices that a boolean mask selects. A dataless one selects everything."""
    if index is None or index.dtype is not torch.bool or index.ndim == 0:
        return [index]
    if not is_dataless(index):
        return index.nonzero().unbind(1)
    unverified("a mask without values is taken to select everything", UnverifiedKind.STAND_IN)
    count = index.numel()
    return [dataless_tensor((count,), (1,), torch.int64, 8 * count) for _ in range(index.ndim)]


def _layout(tensor: Tensor) -> _TensorLayout:
    shape, strides = tuple(tensor.shape), tensor.stride()
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return _TensorLayout(
        shape, strides, tensor.dtype, (last + 1) * tensor.itemsize * (0 not in shape)
    )


def _build(results: Any, tensors: Sequence[Tensor]) -> Any:
    kind = type(results)
    if kind is _TensorLayout:
        return dataless_tensor(*results)
    if kind is _ReturnedOperand:
        return tensors[results.at]
    if isinstance(results, (list, tuple)):
        built = [_build(each, tensors) for each in results]
        return built if kind is list else tuple(built)
    return results
