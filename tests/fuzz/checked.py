"""Runs a program under the checker, as one rank of a fake mesh, and notes what it claims."""

import contextlib
import functools
import gc
import math
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import spmd_types as spmd
from spmd_types._runtime import memory
from spmd_types._runtime.mesh.fake import fake_process_group
from tests.fuzz.program import AXES, Claim, groups_of, parse, ranks_along
from tests.fuzz.vocabulary import NAMES

_MOST_RANKS = 12


@contextlib.contextmanager
def fake_cluster():
    """All programs share one process group, since making one takes longer than a program."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with fake_process_group(0, _MOST_RANKS), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        _mesh_and_groups.cache_clear()
        gc.unfreeze()
        torch.set_num_threads(threads)


@functools.cache
def _mesh_and_groups(sizes):
    names = tuple(AXES.lower()[: len(sizes)])
    mesh = DeviceMesh("cpu", torch.arange(math.prod(sizes)).view(sizes), mesh_dim_names=names)
    groups = {
        name: dist.new_group(list(ranks_along(sizes, axes)[0]))
        for name, axes in groups_of(sizes).items()
    }
    return mesh, groups


class Value(NamedTuple):
    """What the generator may know of a tensor."""

    name: str
    claim: Claim
    shape: tuple[int, ...]
    requires_grad: bool
    is_contiguous: bool
    storage: int


class Stopped(Exception):
    """The last statement raised its `__cause__`."""


class CheckedRun:
    def __init__(self, program):
        self.header = program._replace(lines=())
        self.mesh, groups = _mesh_and_groups(program.mesh)
        self.axes = [spmd.MeshAxis.of(groups[name]) for name in AXES[: len(program.mesh)]]
        self.names = {**NAMES, **groups}
        self.lines, self.claims, self.values = [], [], {}
        self.error = self.findings = None

    @property
    def program(self):
        return self.header._replace(lines=tuple(self.lines))

    def drive(self, write, on_error="raise"):
        """Call `write(self)`, which emits the statements."""
        # A diagnostic searches the heap for a parameter's name, so keep older objects out of it.
        gc.collect()
        gc.freeze()
        strict_mode = "strict" if self.header.strict else "permissive"
        checking = spmd.typecheck(strict_mode, self.header.local, on_error=on_error)
        with spmd.set_current_mesh(self.mesh), checking as self.findings:
            try:
                write(self)
            except Stopped as stopped:
                self.error = stopped.__cause__
        return self

    def emit(self, line):
        statement = parse(line)
        self.lines.append(line)
        try:
            exec(statement.code, self.names)
        except Exception as error:
            raise Stopped from error
        writes = not statement.is_assignment or "inplace" in line
        names = [*self.values] if writes else []
        names += [statement.target] if statement.is_assignment else []
        with torch._C.DisableTorchFunction():
            self.values.update({name: self._describe(name) for name in names})
        self.claims.append({name: self.values[name].claim for name in names})
        return self.values.get(statement.target)

    def has_gradient(self, name):
        with torch._C.DisableTorchFunction():
            return self.names[name].grad is not None

    def _describe(self, name):
        x = self.names[name]
        parts = memory.parts_of(x)
        clashes = tuple(memory.join([part.type for part in parts])[1]) if parts else ()
        claim = _claim(memory.type_of(x), tuple(self.axes), clashes, self.header.local)
        if parts and len({part.type for part in parts}) > 1:
            claim = claim._replace(is_uniform=False)
        storage = torch._C._storage_id(x)
        return Value(name, claim, tuple(x.shape), x.requires_grad, x.is_contiguous(), storage)


@functools.cache
def _claim(typ, axes, clashes, local):
    known = [typ and axis not in clashes and typ.known(axis) for axis in axes]
    kinds = "".join(kind.name if kind else "?" for kind in known)
    if local or typ is None or not typ.sharded:
        return Claim(kinds)
    return Claim(kinds, tuple(tuple(map(axes.index, entry)) for entry in typ.spec))
