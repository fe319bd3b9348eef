"""Making this process a rank that has a GPU and NCCL, as far as its script can tell."""

from __future__ import annotations

import os

from ...cards import Card
from .. import cuda, devices, fsdp1, generators, moves, nccl
from ..kernels import cuda_attention, extensions, flash_attn_package, graphs, triton
from ..marks import gpu_of
from . import collectives, groups, layers, placement, works, wrappers


def install(card: Card) -> None:
    """This changes PyTorch for the rest of the process."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # PyTorch must not find real ones.
    answers = {**generators.ANSWERS, "synchronize": works.synchronize}
    cuda.install(card, nccl.gpus_per_node(), answers)
    for part in (groups, works, collectives, generators, layers, moves, placement, wrappers):
        part.install()
    generators.track_dtensors()
    for part in (fsdp1, cuda_attention, flash_attn_package, graphs):
        part.install()
    triton.install(skip_writing=None)
    extensions.install(lambda tensor: gpu_of(tensor) is not None)
    attention = {**cuda_attention.SPECIAL, **cuda_attention.WITH_VALUES}
    special = {**placement.SPECIAL, **layers.SPECIAL, **attention}
    devices.install(moves.Functions(special), placement.CpuKernels())
