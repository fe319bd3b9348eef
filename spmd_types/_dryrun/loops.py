"""Ending a loop that waits for a value which a dataless tensor will never have."""

from __future__ import annotations

import ast
import collections
import functools
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any, Final, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._core.diagnostics.findings import UnverifiedKind
from .._core.diagnostics.locations import Site
from .._runtime.scope import unverified
from .._script.steps import EndlessLoop
from .._torch.frames import module_of, stack
from .._torch.patching import Original, for_good

# How often one line may read a placeholder, in a loop with no bound and with no step in between.
MOST_READS_IN_A_TEST: Final = 1000
MOST_READS: Final = 20 * MOST_READS_IN_A_TEST

_Loop: TypeAlias = ast.While | ast.For
_ENDLESS_ITERATORS: Final = ("count", "cycle", "repeat")
_reads: Final[collections.Counter[object]] = collections.Counter()


def install() -> None:
    register_optimizer_step_post_hook(lambda *_: _reads.clear())

    @for_good.wrap(torch.nn.init, "_no_grad_trunc_normal_")
    def draw_once(
        _: Original, tensor: Any, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Any:
        """The original draws again until no value is out of bounds."""
        with torch.no_grad():
            return tensor.normal_(mean, std, generator=generator).clamp_(min=a, max=b)


def note_placeholder(reason: str = "a placeholder is read for a tensor's value") -> None:
    unverified(reason, UnverifiedKind.PLACEHOLDER)
    site = Site.here()
    key = site and (site.code, site.offset)
    _reads[key] += 1
    if _reads[key] % MOST_READS_IN_A_TEST == 0:
        _end_any_endless_loop(_reads[key])


def _end_any_endless_loop(reads: int) -> None:
    for depth, (frame, loop) in enumerate(_running_loops()):
        is_deciding = depth == 0 and any(_spans(test, frame.f_lineno) for test in _exit_tests(loop))
        if _has_no_bound(loop) and (is_deciding or reads >= MOST_READS):
            raise EndlessLoop(
                f"the loop at {frame.f_code.co_filename}:{loop.lineno} seems to wait for a value "
                f"that a tensor lacks here: it has read the same placeholder {reads} times"
            )


def _running_loops() -> Iterator[tuple[FrameType, _Loop]]:
    """Innermost first."""
    for frame in stack():
        if not module_of(frame).startswith("spmd_types."):
            for loop in reversed(_loops_in(frame.f_code.co_filename)):
                if loop.lineno >= frame.f_code.co_firstlineno and _spans(loop, frame.f_lineno):
                    yield frame, loop


@functools.cache
def _loops_in(file: str) -> list[_Loop]:
    """Outer ones first."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _Loop)]


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _has_no_bound(loop: _Loop) -> bool:
    if isinstance(loop, ast.While):
        return True
    called = loop.iter.func if isinstance(loop.iter, ast.Call) else None
    return getattr(called, "attr", getattr(called, "id", None)) in _ENDLESS_ITERATORS


def _exit_tests(loop: _Loop) -> Iterator[ast.expr]:
    if isinstance(loop, ast.While):
        yield loop.test
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and any(
            isinstance(each, ast.Break | ast.Return) for each in (*node.body, *node.orelse)
        ):
            yield node.test
