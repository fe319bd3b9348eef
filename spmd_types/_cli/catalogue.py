"""The explanation of each code, from which come `explain`, the manual's page and their tests.

To add one, write `explanations/<CODE>.md` like its neighbours: a first line that says how its
examples run, some prose, and two blocks of Python under `Faulty:` and `Fixed:`. The first line is

    with: fake_mesh(tp=2), typecheck()       the blocks are the body of this `with`, or
    call: verify(step, mesh={"dp": 2})       the blocks are the body of `step(mesh)`, or
    command: spmd-types lint example.py      the blocks are whole files, which it is given

Then run `python -m spmd_types explain --markdown > docs/diagnostics.md`.
"""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from .._core.diagnostics.codes import Code

FOLDER: Final = Path(__file__).with_name("explanations")
IMPORTS: Final = """\
import torch
import torch.distributed as dist

import spmd_types as spmd
from spmd_types import I, P, R, S, V, assert_type, typecheck
from spmd_types.testing import fake_mesh, verify
"""
_LAYOUT: Final = re.compile(
    r"(with|call|command): ([^\n]+)\n\n(.+?)\n\n"
    r"Faulty:\n\n```python\n(.+?)```\n\nFixed:\n\n```python\n(.+?)```\n",
    re.DOTALL,
)


@dataclass(frozen=True)
class Explanation:
    code: Code
    prose: str
    faulty: str
    fixed: str
    """Each example follows `IMPORTS`, unless it is a whole file for `command`."""
    command: str | None
    needs_ranks: bool


def explanation(code: Code) -> Explanation | None:
    path = FOLDER / f"{code.id}.md"
    if not path.exists():
        return None
    match = _LAYOUT.fullmatch(path.read_text("utf-8"))
    if match is None:
        raise ValueError(f"{path} is not laid out as {__name__} describes")
    kind, how, prose, *examples = match.groups()
    if kind == "with":
        examples = [f"with {how}:\n{textwrap.indent(each, '    ')}" for each in examples]
    elif kind == "call":
        bodies = (textwrap.indent(each, "    ") for each in examples)
        examples = [f"def step(mesh):\n{body}\n\nprint({how})\n" for body in bodies]
    command = how if kind == "command" else None
    return Explanation(code, prose, examples[0], examples[1], command, kind == "call")
