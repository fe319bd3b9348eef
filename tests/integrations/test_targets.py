"""Everything that the package patches exists, and a summary says so when something does not."""

import importlib.util
import json
import subprocess
import sys
import textwrap

from spmd_types._integrations import INTEGRATIONS

HAS_MEGATRON = importlib.util.find_spec("megatron") is not None
LIBRARIES = [name for name in INTEGRATIONS if HAS_MEGATRON or not name.startswith("megatron")]


def output_of(*arguments):
    command = [sys.executable, "-W", "ignore", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def printed_by(program):
    return output_of("-c", textwrap.dedent(program)).splitlines()


def test_no_target_of_an_integration_or_a_tool_is_missing():
    program = f"""
        import importlib, sys, spmd_types as spmd
        from spmd_types._integrations import INTEGRATIONS
        for library in {LIBRARIES}:
            importlib.import_module(library)
        for tool in ("_profiles.record.recorder", "_report.recording.recorder"):
            importlib.import_module("spmd_types." + tool)
        with spmd.typecheck(on_error="collect", audit=True) as findings:
            pass
        for library in {LIBRARIES}:
            assert "spmd_types._integrations." + INTEGRATIONS[library] in sys.modules, library
        print(findings.summary)
    """
    assert printed_by(program) == ["0 ops checked, 0 unverified"]


def test_no_target_is_missing_under_check(tmp_path):
    """Here the stand-ins are installed, and each library is imported while checking."""
    script = tmp_path / "train.py"
    script.write_text(
        "".join(f"import {library}\n" for library in LIBRARIES)
        + "import torch.distributed.checkpoint, spmd_types as spmd\n"
        + "torch.distributed.init_process_group('nccl')\n"
        + "spmd.assert_type(torch.ones(2), {torch.distributed.group.WORLD: spmd.V}).exp()\n"
        + "from spmd_types._torch.patching import missing\n"
        + "assert not missing, missing\n"
    )
    assert "No findings" in output_of("-m", "spmd_types", "check", "--world-size", "2", str(script))


FSDP = "torch.distributed.fsdp._fully_shard"
GONE = "so what it does is not followed; tested with"


def test_a_missing_target_is_in_each_summary_once():
    program = f"""
        import spmd_types as spmd
        from {FSDP}._fsdp_param_group import FSDPParamGroup
        del FSDPParamGroup.reshard
        with spmd.typecheck(on_error="collect") as outer:
            for _ in range(2):
                with spmd.typecheck(on_error="collect") as inner:
                    pass
        print(outer.summary, inner.summary, sep="\\n")
    """
    line = f"  unknown location: torch has no `FSDPParamGroup.reshard`, {GONE} 2.11, 2.13 and 2.14"
    assert printed_by(program) == ["0 ops checked, 0 unverified", line] * 2


def test_the_ranks_of_a_job_share_one_line_for_a_missing_target(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from spmd_types._integrations import sdk\n"
        "library = sdk.Integration('json', tested_with='1.0')\n"
        "library.trust('decoder:JSONDecoder', 'gone')\n"
        "library.trust('decoder:JSONDecoder', 'only_in_some', optional=True)\n"
    )
    command = ("-m", "spmd_types", "run", "--nproc", "2", "--format", "json", str(script))
    reasons = [each["reason"] for each in json.loads(output_of(*command))["summary"]["unverified"]]
    assert [each for each in reasons if "json" in each] == [
        f"json has no `JSONDecoder.gone`, {GONE} 1.0"
    ]


def test_integrations_load_though_all_their_targets_are_gone():
    """Each part is looked for by its path, so making that fail is as good as removing them all."""
    program = f"""
        import pkgutil, {", ".join(LIBRARIES)}, spmd_types as spmd, spmd_types.checker

        def gone(name):
            raise ImportError(name)

        pkgutil.resolve_name = gone
        with spmd.typecheck("permissive", on_error="collect") as findings:
            torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        print(any(" has no `" in each.reason for each in findings.summary.unverified))
    """
    assert printed_by(program) == ["True"]
