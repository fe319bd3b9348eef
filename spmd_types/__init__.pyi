"""The names that `__init__.py` loads on first use, for editors and static type checkers."""

from . import checker as checker
from . import rulecheck as rulecheck
from . import rules as rules
from . import runtime as runtime
from . import testing as testing
from . import types as types
from ._audit import Audit as Audit
from ._ops.custom import register_op_rule as register_op_rule
from ._runtime.annotations.dtensor import (
    dtensor_placement_to_spmd_type as dtensor_placement_to_spmd_type,
)
from ._runtime.annotations.dtensor import spmd_redistribute as spmd_redistribute
from ._runtime.annotations.dtensor import (
    spmd_type_to_dtensor_placement as spmd_type_to_dtensor_placement,
)
from ._runtime.annotations.modules import annotate as annotate
from ._runtime.annotations.tensors import get_axis_local_type as get_axis_local_type
from ._runtime.annotations.tensors import maybe_get_axis_local_type as maybe_get_axis_local_type
from ._runtime.annotations.tensors import reinterpret_mesh as reinterpret_mesh
from ._runtime.collectives import all_gather as all_gather
from ._runtime.collectives import all_reduce as all_reduce
from ._runtime.collectives import all_to_all as all_to_all
from ._runtime.collectives import convert as convert
from ._runtime.collectives import invariant_to_replicate as invariant_to_replicate
from ._runtime.collectives import redistribute as redistribute
from ._runtime.collectives import reduce_scatter as reduce_scatter
from ._runtime.collectives import reinterpret as reinterpret
from ._runtime.collectives import shard as shard
from ._runtime.collectives import unshard as unshard
from ._runtime.control import TYPE_CHECKING as TYPE_CHECKING
from ._runtime.functions.decorators import typed_collective as typed_collective
from ._runtime.functions.decorators import typed_kernel as typed_kernel
from ._runtime.functions.registry import (
    register_local_backward_hook as register_local_backward_hook,
)
from ._runtime.mesh.axes import set_dist as set_dist
from ._runtime.mesh.current import current_mesh_all_names as current_mesh_all_names
from ._runtime.mesh.current import current_mesh_names as current_mesh_names
from ._runtime.mesh.current import set_current_mesh as set_current_mesh
from ._runtime.scalar import Scalar as Scalar
from ._runtime.tracebacks import traceback_filtering as traceback_filtering
from .checker import typecheck as typecheck
from .runtime import Infer as Infer
from .runtime import assert_local_type as assert_local_type
from .runtime import assert_local_type_like as assert_local_type_like
from .runtime import assert_type as assert_type
from .runtime import assert_type_like as assert_type_like
from .runtime import current_mesh as current_mesh
from .runtime import get_local_type as get_local_type
from .runtime import get_partition_spec as get_partition_spec
from .runtime import has_local_type as has_local_type
from .runtime import is_type_checking as is_type_checking
from .runtime import local as local
from .runtime import local_map as local_map
from .runtime import merge_types as merge_types
from .runtime import mutate_type as mutate_type
from .runtime import no_typecheck as no_typecheck
from .runtime import register_autograd_function as register_autograd_function
from .runtime import register_decomposition as register_decomposition
from .runtime import register_local_autograd_function as register_local_autograd_function
from .runtime import register_no_typecheck as register_no_typecheck
from .runtime import reinterpret_no_grad as reinterpret_no_grad
from .runtime import trace as trace
from .types import Diagnostic as Diagnostic
from .types import DimSharding as DimSharding
from .types import I as I
from .types import Invariant as Invariant
from .types import LocalSpmdType as LocalSpmdType
from .types import MeshAxis as MeshAxis
from .types import P as P
from .types import Partial as Partial
from .types import PartitionSpec as PartitionSpec
from .types import PerMeshAxisLocalSpmdType as PerMeshAxisLocalSpmdType
from .types import PerMeshAxisSpmdType as PerMeshAxisSpmdType
from .types import PerMeshAxisSpmdTypes as PerMeshAxisSpmdTypes
from .types import R as R
from .types import Replicate as Replicate
from .types import S as S
from .types import Shard as Shard
from .types import SpmdType as SpmdType
from .types import SpmdTypeError as SpmdTypeError
from .types import SpmdTypeWarning as SpmdTypeWarning
from .types import TensorSharding as TensorSharding
from .types import V as V
from .types import Varying as Varying
from .types import normalize_axis as normalize_axis
from .types import normalize_mesh as normalize_mesh
from .types import normalize_partition_spec as normalize_partition_spec
