"""Every command finds an error here, and those that run it leave something unverified."""

import torch
from torch.distributed.device_mesh import init_device_mesh

import spmd_types as spmd

mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
with spmd.no_typecheck():
    share = torch.ones(3)
spmd.assert_type(share, {"tp": spmd.P})
share.exp()
