"""Type values, mesh axes, and the functions that normalise them."""

from ._core.axis_types import (
    I,
    P,
    PerMeshAxisLocalSpmdType,
    PerMeshAxisSpmdType,
    R,
    S,
    Shard,
    V,
    to_local_type,
)
from ._core.diagnostics.diagnostic import Diagnostic
from ._core.diagnostics.errors import (
    DTensorPropagationError,
    RedistributeError,
    SpmdTypeError,
    SpmdTypeWarning,
)
from ._core.mesh_axis import MeshAxis
from ._runtime.mesh.axes import DeviceMeshAxis, format_axis, normalize_axis, normalize_mesh
from ._runtime.specs import (
    LocalSpmdType,
    PartitionSpec,
    PartitionSpecEntry,
    PerMeshAxisSpmdTypes,
    PerMeshAxisSpmdTypesArg,
    SpmdType,
    normalize_local_type,
    normalize_partition_spec,
    partition_spec_get_shard,
    partition_spec_to_shard_types,
    shard_types_to_partition_spec,
)
from ._runtime.tensor_sharding import DimSharding, TensorSharding, normalize_dim_sharding

Replicate, Invariant, Varying, Partial = R, I, V, P

__all__ = [
    "DTensorPropagationError",
    "DeviceMeshAxis",
    "Diagnostic",
    "DimSharding",
    "I",
    "Invariant",
    "LocalSpmdType",
    "MeshAxis",
    "P",
    "Partial",
    "PartitionSpec",
    "PartitionSpecEntry",
    "PerMeshAxisLocalSpmdType",
    "PerMeshAxisSpmdType",
    "PerMeshAxisSpmdTypes",
    "PerMeshAxisSpmdTypesArg",
    "R",
    "RedistributeError",
    "Replicate",
    "S",
    "Shard",
    "SpmdType",
    "SpmdTypeError",
    "SpmdTypeWarning",
    "TensorSharding",
    "V",
    "Varying",
    "format_axis",
    "normalize_axis",
    "normalize_dim_sharding",
    "normalize_local_type",
    "normalize_mesh",
    "normalize_partition_spec",
    "partition_spec_get_shard",
    "partition_spec_to_shard_types",
    "shard_types_to_partition_spec",
    "to_local_type",
]
