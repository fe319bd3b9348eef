"""What programs and stored files rely on. At a release, `python -m tests.released.surface VERSION`
writes it into a folder of that name, to which `test_released.py` holds every later change."""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import pickle
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

import spmd_types as spmd
from spmd_types._cli.main import build_parser
from spmd_types.testing import fake_mesh

HERE = Path(__file__).parent
MODULES = ("", ".checker", ".rulecheck", ".rules", ".runtime", ".testing", ".types")
IMPORTED_BY_PYTORCH = {"._checker": ["typecheck"], "._mesh_axis": ["flatten_axes"]}
FAULTY = str(HERE / "faulty.py")
RECORDED = str(HERE.parent / "profiles" / "scripts" / "tensor_parallel.py")
COMMANDS = {
    "lint": ["lint", FAULTY],
    "check": ["check", "--world-size", "2", FAULTY],
    "run": ["run", "--nproc", "2", FAULTY],
}


def names():
    offered = {path: importlib.import_module(f"spmd_types{path}").__all__ for path in MODULES}
    found = {}
    for path, listed in (offered | IMPORTED_BY_PYTORCH).items():
        module = importlib.import_module(f"spmd_types{path}")
        for name in listed:
            found |= described(f"{module.__name__}.{name}", getattr(module, name))
    with spmd.typecheck(on_error="collect") as findings:
        return (
            found
            | described("findings", type(findings))
            | described("findings.summary", type(findings.summary))
        )


def described(name, value):
    """The parameters of `value` and of its public members. None for what is not called."""
    found = {name: parameters(value)}
    if inspect.isclass(value):
        ours = [cls for cls in value.__mro__ if cls.__module__.startswith("spmd_types")]
        members = [member for cls in ours for member in vars(cls)]
        if dataclasses.is_dataclass(value):
            members += [field.name for field in dataclasses.fields(value)]
        for member in sorted(members):
            if not member.startswith("_"):
                found[f"{name}.{member}"] = parameters(getattr(value, member, None))
    return found


def parameters(value):
    if not (inspect.isroutine(value) or inspect.isclass(value)) or isinstance(value, enum.EnumMeta):
        return None
    with contextlib.suppress(ValueError):
        listed = inspect.signature(value).parameters.values()
        return [f"{each.name} {each.kind.name} {default_of(each)}" for each in listed]
    return None


def default_of(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return repr(parameter.default).partition(" at 0x")[0]


def flags(parser=None):
    parser, found = parser or build_parser(), {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= flags(command)
            continue
        for spelling in action.option_strings or [action.metavar]:
            found[f"{parser.prog} {spelling}"] = {
                "nargs": action.nargs,
                "type": action.type and action.type.__name__,
                "choices": sorted(action.choices or ()),
            }
    return found


def entry_points():
    points = metadata.distribution("spmd-types").entry_points
    return sorted(point.value for point in points)


def spmd_types(*arguments, cwd=None):
    command = [sys.executable, "-m", "spmd_types", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def keys(value, path=""):
    """Each path into a JSON value, with the type that is found there."""
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")}
    if isinstance(value, list):
        return {f"{path}: list"} | {key for item in value for key in keys(item, f"{path}[]")}
    return {f"{path}: {type(value).__name__}"}


def output(command, form):
    name, *rest = COMMANDS[command]
    with tempfile.TemporaryDirectory() as folder:
        report = ["--report", folder] if (command, form) == ("check", "json") else []
        done = spmd_types(name, "--format", form, *report, *rest, cwd=folder)
        files = sorted(path.name for path in Path(folder).iterdir())
    return {
        "status": done.returncode,
        "keys": sorted(keys(json.loads(done.stdout))),
        "files": files,
    }


def codes():
    return [line.split()[:2] for line in spmd_types("explain").stdout.splitlines()]


def values():
    """What users keep in pickles, by name."""
    with fake_mesh(dp=2, tp=4), spmd.typecheck(local=False, on_error="collect") as findings:
        tp = spmd.normalize_axis("tp")
        tensor = spmd.assert_type(torch.randn(2, 3), {"dp": spmd.P, "tp": spmd.S(1)})
        model = spmd.annotate(torch.nn.Linear(2, 2), {"*": {"dp": spmd.R, "tp": spmd.I}})
        # Made from text, so that no path of the machine is stored.
        error = eval("tensor.exp(), spmd.SpmdTypeError('no')")[1]
        return {
            "types": [spmd.R, spmd.I, spmd.V, spmd.P, spmd.S(1), spmd.Infer],
            "axis": tp,
            "spec": spmd.PartitionSpec(None, ("dp", tp)),
            "type": spmd.SpmdType({"dp": spmd.R}, spmd.PartitionSpec("tp", None)),
            "sharding": spmd.TensorSharding("dp", None),
            "audit": spmd.Audit(every=3),
            "tensor": tensor,
            "model": model,
            "diagnostic": findings.diagnostics[0],
            "error": error,
        }


def freeze(folder):
    folder.mkdir()
    outputs = {f"{c} {f}": output(c, f) for c in COMMANDS for f in ("json", "sarif")}
    parts = {"names": names(), "flags": flags(), "outputs": outputs, "codes": codes()}
    parts["entry_points"] = entry_points()
    (folder / "surface.json").write_text(json.dumps(parts, indent=1) + "\n")

    (folder / "values.pickle").write_bytes(pickle.dumps(values()))
    profile = str(folder / "profile.json")
    spmd_types("run", "--nproc", "4", "--record", profile, RECORDED)
    (folder / "profile.txt").write_text(spmd_types("profile", "show", profile).stdout)
    (folder / ".profile.json.lock").unlink()


if __name__ == "__main__":
    freeze(HERE / sys.argv[1])
