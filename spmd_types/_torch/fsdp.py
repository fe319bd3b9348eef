"""The marks that FSDP1 and FSDP2 leave on modules and parameters."""

from __future__ import annotations

import sys

from torch import nn


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether FSDP gathers parameters for this module's forward."""
    api = sys.modules.get("torch.distributed.fsdp")
    return api is not None and isinstance(module, (api.FSDPModule, api.FullyShardedDataParallel))


def is_flat_parameter(value: object) -> bool:
    return getattr(value, "_is_flat_param", False) is True


def is_flattened(value: object) -> bool:
    """Whether it is the rank's part of a parameter that FSDP1 has put into a flat one."""
    return getattr(value, "_fsdp_flattened", False) is True
