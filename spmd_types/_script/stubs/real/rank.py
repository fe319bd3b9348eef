"""Making this process a rank that has a GPU and NCCL, as far as its script can tell."""

from __future__ import annotations

import os

from .. import cuda, devices
from . import collectives, generators, groups, layers, placement, works, wrappers


def install() -> None:
    """This changes PyTorch for the rest of the process."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # PyTorch must not find real ones.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    gpus = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"])
    cuda.install(gpus, {**generators.ANSWERS, "synchronize": works.synchronize})
    for part in (groups, works, collectives, generators, layers, placement, wrappers):
        part.install()
    special = {**placement.SPECIAL, **layers.SPECIAL}
    devices.install(placement.Functions(special), placement.Kernels())
