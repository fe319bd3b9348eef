"""The environment variables by which a process knows that it is a rank."""

from __future__ import annotations

import os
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
        "GROUP_WORLD_SIZE": world_size // per_node,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": store_port is not None,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if store_port is None:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    else:
        variables |= {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}
    return {name: str(value) for name, value in variables.items()}


def attempt() -> str:
    """How often torchrun has restarted the ranks."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
