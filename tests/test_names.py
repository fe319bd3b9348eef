"""Where the public names live, and what importing them costs."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import spmd_types as spmd
from tests.helpers import ROOT

TYPES = """R I V P S Shard Replicate Invariant Varying Partial PerMeshAxisLocalSpmdType
    PerMeshAxisSpmdType PerMeshAxisSpmdTypes LocalSpmdType PartitionSpec SpmdType TensorSharding
    DimSharding SpmdTypeError MeshAxis normalize_axis normalize_mesh normalize_partition_spec"""
RUNTIME = """assert_type assert_type_like assert_local_type assert_local_type_like merge_types
    mutate_type reinterpret_no_grad has_local_type get_local_type get_partition_spec trace local
    local_map Infer no_typecheck register_no_typecheck register_autograd_function
    register_local_autograd_function register_decomposition is_type_checking current_mesh"""
PROMISED = {
    "": f"""{TYPES} {RUNTIME} Scalar set_current_mesh current_mesh_names current_mesh_all_names
        reinterpret_mesh get_axis_local_type maybe_get_axis_local_type all_reduce all_gather
        reduce_scatter all_to_all redistribute unshard convert reinterpret shard
        invariant_to_replicate set_dist TYPE_CHECKING traceback_filtering rules
        register_local_backward_hook dtensor_placement_to_spmd_type spmd_type_to_dtensor_placement
        spmd_redistribute""",
    ".checker": "typecheck SpmdTypeMode is_type_checking local_map no_typecheck",
    ".types": f"""{TYPES} DeviceMeshAxis PartitionSpecEntry PerMeshAxisSpmdTypesArg
        RedistributeError DTensorPropagationError normalize_local_type normalize_dim_sharding
        to_local_type format_axis shard_types_to_partition_spec partition_spec_to_shard_types
        partition_spec_get_shard""",
    ".runtime": RUNTIME,
    ".rules": """NdimWithSpmdType einsum all_reduce all_gather reduce_scatter all_to_all convert
        reinterpret output ignore run_typecheck hook_shape hook_kwargs bind_forward_args""",
    ".rulecheck": "rulecheck RuleCheckError RuleCheckReport RuleCheckRejection RuleCheckPlacement",
    "._mesh_axis": "flatten_axes",
    "._checker": "typecheck",
}


@pytest.mark.parametrize("path", PROMISED)
def test_a_name_is_one_object_wherever_it_is_offered(path):
    module = importlib.import_module(f"spmd_types{path}")
    for name in PROMISED[path].split():
        value = getattr(module, name)
        if name in spmd.__all__ and not path.startswith((".rule", "._")):
            assert value is getattr(spmd, name)


def test_the_stub_lists_every_name():
    stub = Path(spmd.__file__).with_suffix(".pyi").read_text()
    assert set(spmd.__all__) <= set(re.findall(r" as (\w+)", stub))


@pytest.mark.parametrize("path", ["", ".types", ".checker", ".rules", ".rulecheck", ".testing"])
def test_the_reference_lists_every_name(path):
    page = (ROOT / "docs" / "api.md").read_text()
    listed = set(re.findall(r"`(?:rules\.|testing\.)?(\w+)[`(]", page))
    assert set(importlib.import_module(f"spmd_types{path}").__all__) - listed == set()


IMPORTS = """
import sys
import spmd_types as spmd
assert "torch" not in sys.modules
import spmd_types._mesh_axis, spmd_types.runtime, spmd_types.types
for name in set(spmd.__all__) - {"typecheck", "Audit"}:
    getattr(spmd, name)
assert "spmd_types._checker" not in sys.modules
with spmd.typecheck():
    pass
heavy = {"torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp"} & set(sys.modules)
assert not heavy, heavy
"""

# PyTorch 2.14 does this of its own accord. The finder makes every version do it.
DURING_FSDP = """
import sys

class ImportOnTheWay:
    def find_spec(self, name, path, target=None):
        if name.endswith("._fully_shard._fsdp_param"):
            sys.meta_path.remove(self)
            import spmd_types as spmd
            from spmd_types._checker import typecheck
            from spmd_types._mesh_axis import flatten_axes
            from spmd_types.runtime import get_partition_spec
            from spmd_types.types import partition_spec_to_shard_types
            [getattr(spmd, name) for name in spmd.__all__]

sys.meta_path.insert(0, ImportOnTheWay())
from torch.distributed.fsdp import fully_shard
assert "spmd_types._checker" in sys.modules
"""


@pytest.mark.parametrize("script", [IMPORTS, DURING_FSDP], ids=["light", "during-fsdp"])
def test_importing(script):
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
