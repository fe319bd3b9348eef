"""The environment variables by which a process knows that it is a rank."""

from __future__ import annotations

import sys
from typing import Final

LOOPBACK: Final = "127.0.0.1"
_INTERFACE: Final = "lo" if sys.platform == "linux" else "lo0"
_DEFAULT_PORT: Final = 29500


def rank_variables(
    rank: int, world_size: int, per_node: int, store_port: int | None
) -> dict[str, str]:
    """As torchrun would set them. A rank with no `store_port` has no peers and no devices."""
    variables: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": rank % per_node,
        "GROUP_RANK": rank // per_node,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": per_node,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": store_port or _DEFAULT_PORT,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    if store_port is None:
        variables |= {
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": world_size,
            "GROUP_WORLD_SIZE": world_size // per_node,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "CUDA_VISIBLE_DEVICES": "",
        }
    else:
        variables |= {
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "GLOO_SOCKET_IFNAME": _INTERFACE,
            "NCCL_SOCKET_IFNAME": _INTERFACE,
        }
    return {name: str(value) for name, value in variables.items()}
