"""A type checker for distributed PyTorch training.

Names are loaded on first use. So the linter runs without torch, and PyTorch can import this
package while it is itself half imported.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from ._old_paths import OldPaths as _OldPaths

_sys.meta_path.append(_OldPaths())

_SUBMODULES = ("checker", "rulecheck", "rules", "runtime", "testing", "types")
_HOMES = {
    "types": """
        R I V P S Shard Replicate Invariant Varying Partial PerMeshAxisLocalSpmdType
        PerMeshAxisSpmdType PerMeshAxisSpmdTypes LocalSpmdType PartitionSpec SpmdType
        TensorSharding DimSharding SpmdTypeError SpmdTypeWarning Diagnostic
        MeshAxis normalize_axis normalize_mesh normalize_partition_spec""",
    "runtime": """
        assert_type assert_type_like assert_local_type assert_local_type_like merge_types
        mutate_type reinterpret_no_grad get_local_type has_local_type get_partition_spec
        current_mesh is_type_checking no_typecheck register_no_typecheck local local_map Infer trace
        register_autograd_function register_local_autograd_function register_decomposition""",
    "checker": "typecheck",
    "_audit": "Audit",
    "_ops.custom": "register_op_rule",
    "_runtime.annotations.tensors": """
        get_axis_local_type maybe_get_axis_local_type reinterpret_mesh""",
    "_runtime.mesh.axes": "set_dist",
    "_runtime.collectives": """
        all_reduce all_gather reduce_scatter all_to_all redistribute unshard convert reinterpret
        shard invariant_to_replicate""",
    "_runtime.control": "TYPE_CHECKING",
    "_runtime.mesh.current": "set_current_mesh current_mesh_names current_mesh_all_names",
    "_runtime.functions.registry": "register_local_backward_hook",
    "_runtime.functions.decorators": "typed_collective typed_kernel",
    "_runtime.annotations.modules": "annotate",
    "_runtime.annotations.dtensor": """
        dtensor_placement_to_spmd_type spmd_type_to_dtensor_placement spmd_redistribute""",
    "_runtime.scalar": "Scalar",
    "_runtime.tracebacks": "traceback_filtering",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = ["rules", *_HOME_OF]


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(_importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
