"""Every call of `torch.distributed` that communicates: one row for each, with all its spellings.

A spelling gives the role of each parameter, in order:

    input, output, inout           tensors or lists of them; with neither of the last two, the
                                   output is returned
    group, op, tag, async_op       as PyTorch has them
    rank, global_rank              the root or the peer, counted in the group or in the world
    input_splits, output_splits    of an all-to-all
    gather_dim, shard_dim          of an all-to-all that changes which dim is sharded
    directions                     of a batch of transfers, whose ranks and tags are lists too
    _                              of no concern here
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple


class Kind(str, enum.Enum):
    """What a call does. Each is equal to its name in messages, reports and profiles."""

    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    REDUCE_SCATTER = "reduce_scatter"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    GATHER = "gather"
    SCATTER = "scatter"
    ALL_TO_ALL = "all_to_all"
    SEND = "send"
    RECV = "recv"
    BARRIER = "barrier"

    __str__ = str.__str__


REDUCING: Final = frozenset({Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER})
REPLICATING: Final = frozenset({Kind.ALL_REDUCE, Kind.BROADCAST, Kind.ALL_GATHER})
"""Every rank gets the same result."""
ROOTED: Final = frozenset({Kind.REDUCE, Kind.BROADCAST, Kind.GATHER, Kind.SCATTER})
POINT_TO_POINT: Final = frozenset({Kind.SEND, Kind.RECV})
SYMMETRIC: Final = frozenset(Kind) - ROOTED - POINT_TO_POINT - {Kind.BARRIER}
"""Every rank gives tensors, and gets some."""
COPYING: Final = frozenset(Kind) - REDUCING - POINT_TO_POINT - {Kind.BARRIER}
"""Collectives that pass values on as they are."""


class Api(enum.Enum):
    """Where a spelling is found. The value is what comes before its name."""

    PYTHON = "torch.distributed."
    BUILTIN = "torch._C._distributed_c10d."
    METHOD = "torch.distributed.ProcessGroup."
    FUNCTIONAL = "torch.distributed._functional_collectives."
    DIFFERENTIABLE = "torch.distributed.nn."
    C10D = "c10d::"
    C10D_FUNCTIONAL = "_c10d_functional::"
    C10D_AUTOGRAD = "_c10d_functional_autograd::"
    DTENSOR = "_dtensor::"


@dataclass(frozen=True, eq=False)
class DistributedCall:
    kind: Kind
    spellings: Mapping[Api, Mapping[str, str]] = field(repr=False)
    """Roles by name. Where a key has several names, the later ones are old or mean the same."""
    itemwise: bool = False
    """Whether it is one collective for each input, which has one output."""
    coalesced: bool = False
    listed: bool = False
    """Whether what goes to each rank, or comes from it, is a tensor of its own in a list."""
    objects: bool = False
    """Whether it moves Python objects, by way of other calls."""
    asynchronous: bool = False
    """Whether its Python function returns a handle without being asked to."""

    @property
    def moves_tensors(self) -> bool:
        return self.kind is not Kind.BARRIER and not self.objects


_PYTHON, _METHOD, _FUNCOL, _NN = Api.PYTHON, Api.METHOD, Api.FUNCTIONAL, Api.DIFFERENTIABLE
_C10D, _FUNCOL_OP = Api.C10D, Api.C10D_FUNCTIONAL
_SPLITS: Final = "output_splits input_splits"

# fmt: off
CALLS: Final = (
    DistributedCall(Kind.ALL_REDUCE, itemwise=True, spellings={
        _PYTHON: {"all_reduce": "inout op group async_op"},
        _METHOD: {"allreduce": "group inout op"},
        _FUNCOL: {"all_reduce": "input op group"},
        _NN: {"all_reduce": "input op group"},
        _C10D: {"allreduce_": "inout group op _ async_op"},
        _FUNCOL_OP: {"all_reduce": "input op group", "all_reduce_": "inout op group"},
    }),
    DistributedCall(Kind.ALL_REDUCE, itemwise=True, coalesced=True, spellings={
        _PYTHON: {"all_reduce_coalesced": "inout op group async_op"},
        _METHOD: {"allreduce_coalesced": "group inout op"},
        _FUNCOL: {"all_reduce_coalesced": "input op group"},
        _C10D: {"allreduce_coalesced_": "inout group op async_op"},
        _FUNCOL_OP: {
            "all_reduce_coalesced": "input op group",
            "all_reduce_coalesced_": "inout op group",
        },
    }),
    DistributedCall(Kind.REDUCE, itemwise=True, spellings={
        _PYTHON: {"reduce": "inout global_rank op group async_op rank"},
        _METHOD: {"reduce": "group inout rank op"},
        _NN: {"reduce": "input global_rank op group"},
        _C10D: {"reduce_": "inout group op rank _ async_op"},
    }),
    DistributedCall(Kind.REDUCE_SCATTER, listed=True, spellings={
        _PYTHON: {"reduce_scatter": "output input op group async_op"},
        _METHOD: {"reduce_scatter": "group output input op"},
        _NN: {"reduce_scatter": "output input op group"},
        _C10D: {"reduce_scatter_": "output input group op async_op"},
    }),
    DistributedCall(Kind.REDUCE_SCATTER, spellings={
        _PYTHON: {
            "reduce_scatter_single reduce_scatter_tensor _reduce_scatter_base":
                "output input op group async_op",
        },
        _METHOD: {"reduce_scatter_single _reduce_scatter_base": "group output input op"},
        _FUNCOL: {
            "reduce_scatter_single reduce_scatter_tensor": "input op _ group",
            "reduce_scatter_single_autograd reduce_scatter_tensor_autograd": "input op _ group",
        },
        _C10D: {"_reduce_scatter_base_": "output input group op async_op"},
        _FUNCOL_OP: {
            "reduce_scatter_tensor": "input op _ group",
            "reduce_scatter_tensor_out": "input op _ group output",
        },
        Api.C10D_AUTOGRAD: {"reduce_scatter_tensor": "input op _ group"},
    }),
    DistributedCall(Kind.REDUCE_SCATTER, itemwise=True, coalesced=True, spellings={
        _METHOD: {
            "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced":
                "group output input op",
        },
        _FUNCOL: {
            "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced": "input op _ group",
        },
        _C10D: {"reduce_scatter_tensor_coalesced_": "output input group op async_op"},
        _FUNCOL_OP: {"reduce_scatter_tensor_coalesced": "input op _ group"},
    }),
    DistributedCall(Kind.BROADCAST, itemwise=True, spellings={
        _PYTHON: {"broadcast": "inout global_rank group async_op rank"},
        _METHOD: {"broadcast": "group inout rank"},
        _FUNCOL: {"broadcast": "input rank group"},
        _NN: {"broadcast": "input global_rank group"},
        _C10D: {"broadcast_": "inout group rank _ async_op"},
        _FUNCOL_OP: {"broadcast": "input rank group", "broadcast_": "inout rank group"},
    }),
    DistributedCall(Kind.BROADCAST, itemwise=True, coalesced=True, spellings={
        Api.BUILTIN: {"_broadcast_coalesced": "group inout _ rank"},
    }),
    DistributedCall(Kind.ALL_GATHER, listed=True, spellings={
        _PYTHON: {"all_gather": "output input group async_op"},
        _METHOD: {"allgather": "group output input"},
        _NN: {"all_gather": "input group"},
        _C10D: {"allgather_": "output input group async_op"},
    }),
    DistributedCall(Kind.ALL_GATHER, spellings={
        _PYTHON: {
            "all_gather_single all_gather_into_tensor _all_gather_base":
                "output input group async_op",
        },
        _METHOD: {"all_gather_single _allgather_base": "group output input"},
        _FUNCOL: {
            "all_gather_single all_gather_tensor": "input _ group",
            "all_gather_single_autograd all_gather_tensor_autograd": "input _ group",
        },
        _NN: {"_all_gather_base": "output input group"},
        _C10D: {"_allgather_base_": "output input group async_op"},
        _FUNCOL_OP: {
            "all_gather_into_tensor": "input _ group",
            "all_gather_into_tensor_out": "input _ group output",
        },
        Api.C10D_AUTOGRAD: {"all_gather_into_tensor": "input _ group"},
    }),
    DistributedCall(Kind.ALL_GATHER, listed=True, coalesced=True, spellings={
        _PYTHON: {"all_gather_coalesced": "output input group async_op"},
        _METHOD: {"allgather_coalesced": "group output input"},
        _C10D: {"allgather_coalesced_": "output input group async_op"},
    }),
    DistributedCall(Kind.ALL_GATHER, itemwise=True, coalesced=True, spellings={
        _METHOD: {
            "all_gather_single_coalesced allgather_into_tensor_coalesced": "group output input",
        },
        _FUNCOL: {"all_gather_single_coalesced all_gather_into_tensor_coalesced": "input group"},
        _C10D: {"allgather_into_tensor_coalesced_": "output input group async_op"},
        _FUNCOL_OP: {"all_gather_into_tensor_coalesced": "input _ group"},
    }),
    DistributedCall(Kind.GATHER, listed=True, spellings={
        _PYTHON: {"gather": "input output global_rank group async_op rank"},
        _METHOD: {"gather": "group output input rank"},
        _NN: {"gather": "input global_rank group"},
        _C10D: {"gather_": "output input group rank async_op"},
    }),
    DistributedCall(Kind.GATHER, spellings={
        _PYTHON: {
            "gather_single gather_into_tensor": "input output global_rank group async_op rank",
        },
        _METHOD: {"gather_single gather_into_tensor": "group output input"},
        _C10D: {"gather_into_tensor_": "output input group rank async_op"},
    }),
    DistributedCall(Kind.SCATTER, listed=True, spellings={
        _PYTHON: {"scatter": "output input global_rank group async_op rank"},
        _METHOD: {"scatter": "group output input rank"},
        _NN: {"scatter": "input global_rank group"},
        _C10D: {"scatter_": "output input group rank async_op"},
    }),
    DistributedCall(Kind.ALL_TO_ALL, listed=True, spellings={
        _PYTHON: {"all_to_all": "output input group async_op"},
        _METHOD: {"alltoall": "group output input"},
        _NN: {"all_to_all": "output input group"},
        _C10D: {"alltoall_": "output input group async_op"},
    }),
    DistributedCall(Kind.ALL_TO_ALL, spellings={
        _PYTHON: {"all_to_all_single": f"output input {_SPLITS} group async_op"},
        _METHOD: {"all_to_all_single alltoall_base": f"group output input {_SPLITS}"},
        _FUNCOL: {
            "all_to_all_single all_to_all_single_autograd": f"input {_SPLITS} group",
            "permute_tensor": "input _ group",
        },
        _NN: {"all_to_all_single": f"output input {_SPLITS} group"},
        _C10D: {"alltoall_base_": f"output input group {_SPLITS} async_op"},
        _FUNCOL_OP: {"all_to_all_single": f"input {_SPLITS} group"},
        Api.C10D_AUTOGRAD: {"all_to_all_single": f"input {_SPLITS} group"},
    }),
    DistributedCall(Kind.ALL_TO_ALL, spellings={
        Api.DTENSOR: {"shard_dim_alltoall": "input gather_dim shard_dim group"},
    }),
    DistributedCall(Kind.SEND, spellings={
        _PYTHON: {"send": "input global_rank group tag rank"},
    }),
    DistributedCall(Kind.SEND, asynchronous=True, spellings={
        _PYTHON: {"isend": "input global_rank group tag rank"},
        _METHOD: {"send": "group input rank tag"},
        _C10D: {"send": "input group rank tag"},
        _FUNCOL_OP: {"isend": "input rank tag group"},
    }),
    DistributedCall(Kind.RECV, spellings={
        _PYTHON: {"recv": "output global_rank group tag rank"},
    }),
    DistributedCall(Kind.RECV, asynchronous=True, spellings={
        _PYTHON: {"irecv": "output global_rank group tag rank"},
        _METHOD: {"recv": "group output rank tag", "recv_anysource": "group output tag"},
        _C10D: {"recv_": "output group rank tag", "recv_any_source_": "output group tag"},
        _FUNCOL_OP: {"irecv": "output rank tag group"},
    }),
    # A batch sends too, but only what it receives is changed.
    DistributedCall(Kind.RECV, asynchronous=True, coalesced=True, spellings={
        _PYTHON: {"batch_isend_irecv": "output"},
        _FUNCOL_OP: {"batch_p2p_ops": "directions rank tag output group"},
    }),
    DistributedCall(Kind.BARRIER, spellings={
        _PYTHON: {"barrier": "group async_op", "monitored_barrier": "group"},
        _C10D: {"barrier": "_ group _ async_op"},
    }),
    DistributedCall(Kind.BROADCAST, objects=True, spellings={
        _PYTHON: {"broadcast_object_list": "output global_rank group _ rank"},
    }),
    DistributedCall(Kind.ALL_GATHER, objects=True, spellings={
        _PYTHON: {"all_gather_object": "output input group"},
    }),
    DistributedCall(Kind.GATHER, objects=True, spellings={
        _PYTHON: {"gather_object": "input output global_rank group rank"},
    }),
    DistributedCall(Kind.SCATTER, objects=True, spellings={
        _PYTHON: {"scatter_object_list": "output input global_rank group rank"},
    }),
    DistributedCall(Kind.SEND, objects=True, spellings={
        _PYTHON: {"send_object_list": "input global_rank group _ rank"},
    }),
    DistributedCall(Kind.RECV, objects=True, spellings={
        _PYTHON: {"recv_object_list": "output global_rank group _ rank"},
    }),
)
# fmt: on

NAMESPACES: Final = (
    *(api.value for api in (Api.C10D, Api.C10D_FUNCTIONAL, Api.C10D_AUTOGRAD, Api.DTENSOR)),
    "c10d_functional::",  # The first functional collectives, which have no rows.
)
"""An operator here is taken to communicate, unless it is listed below."""

RETURN_THEIR_INPUT: Final = frozenset(
    {
        "_c10d_functional::wait_tensor",
        "_c10d_functional::_wrap_tensor_autograd",
        "c10d_functional::wait_tensor",
    }
)
MOVE_NO_TENSOR_DATA: Final = RETURN_THEIR_INPUT | {
    "c10d::check_for_nan",
    "c10d::monitored_barrier_",
    "_dtensor::mesh_get_process_group",
}


class Spelling(NamedTuple):
    """One way to make a call. Some exist only in some versions of torch."""

    row: DistributedCall
    api: Api
    name: str
    roles: tuple[str, ...]
    current_name: str
    """The same for a function and for its old names."""


def _spellings() -> Iterator[Spelling]:
    for row in CALLS:
        for api, entries in row.spellings.items():
            for names, roles in entries.items():
                for name in names.split():
                    yield Spelling(row, api, name, tuple(roles.split()), names.split()[0])


SPELLINGS: Final = {each.api.value + each.name: each for each in _spellings()}
"""By full name, such as `torch.distributed.all_reduce` or `c10d::allreduce_`."""


def spellings_in(*apis: Api) -> list[Spelling]:
    return [each for each in SPELLINGS.values() if each.api in apis]
