"""Rows for operators that the tables lack, made from what their schemas and tags say."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch._ops import OpOverload, OpOverloadPacket

from .labels import elementwise
from .op import Op


def overloads(operator: object) -> list[OpOverload]:
    if isinstance(operator, OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    return [operator] if isinstance(operator, OpOverload) else []


def from_schemas(name: str, candidates: Sequence[OpOverload]) -> Op:
    """A row that is linear in nothing, and writes what any of `candidates` writes."""
    schemas = [o._schema for o in candidates if not any(a.is_out for a in o._schema.arguments)]
    schemas = schemas or [o._schema for o in candidates]
    if not schemas:
        return Op(name)
    params = max(([a.name for a in s.arguments if not a.kwarg_only] for s in schemas), key=len)
    written = {
        params[at] if not argument.kwarg_only else argument.name
        for schema in schemas
        for at, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    }
    is_pointwise = any(torch.Tag.pointwise in o.tags for o in candidates)
    results = [result.alias_info for schema in schemas for result in schema.returns]
    return Op(
        name,
        " ".join(map(_spelling, params)),
        dims=elementwise if is_pointwise else None,
        writes=" ".join(sorted(map(_spelling, written))),
        view=any(alias and not alias.is_write for alias in results),
        pointwise=is_pointwise,
        aliases={a.name: _spelling(a.name) for schema in schemas for a in schema.arguments},
    )


def _spelling(param: str) -> str:
    return "input" if param == "self" else param
