"""Every Python block of the README and the manual runs, in order, in one namespace for each page.

`<!-- no-run -->` before a block marks a fragment; `<!-- raises: CODE -->`, one that must fail.
"""

import json
import re
import shlex
import sys
import types
from pathlib import Path

import pytest
import torch.distributed as dist

import spmd_types as spmd
from spmd_types._cli.main import build_parser
from spmd_types._core.diagnostics.codes import CODES
from tests.helpers import ROOT

BLOCK = re.compile(r"(?:<!-- (no-run|raises: \w+) -->\n+)?^```python\n(.*?)^```", re.S | re.M)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTES = [ROOT / "CHANGELOG.md", *ROOT.glob("clients/*.md"), *ROOT.glob("tests/*/README.md")]


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / name).read_text(), re.S | re.M)


def runnable_blocks(page):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if block[1] != "no-run":
            padding = "\n" * text.count(
                "\n", 0, block.start(2)
            )  # So that line numbers are the page's.
            yield (
                (block[1] or "").removeprefix("raises: "),
                compile(padding + block[2], page, "exec"),
            )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(runnable_blocks(p))], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Dynamo imports the module that a function says it is from.
    monkeypatch.setitem(sys.modules, "__manual__", types.ModuleType("__manual__"))
    namespace = vars(sys.modules["__manual__"])
    for code, block in runnable_blocks(page):
        if code:
            with pytest.raises(spmd.SpmdTypeError) as caught:
                exec(block, namespace)
            assert caught.value.diagnostic.code == code
        else:
            exec(block, namespace)
    assert not dist.is_initialized(), "the page leaves a process group behind"


@pytest.mark.parametrize("page", PAGES + NOTES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_to_files_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_codes_exist(page):
    text = page.read_text()
    assert set(re.findall(r"SPMD\d{3}", text)) <= set(CODES)
    for command in re.findall(r"^(?:\$ | *- run: )?spmd-types (\w[^>\n]*)", text, re.M):
        build_parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("pages", [("README.md", "docs/start.md"), ("docs/verdict.md",)])
def test_a_command_prints_what_is_shown(pages, cli, monkeypatch):
    (transcript,) = {blocks(page, "text")[0] for page in pages}
    command, *shown = transcript.splitlines()
    monkeypatch.chdir(ROOT)
    printed = cli(*command.split()[2:]).out.splitlines()
    assert [line for line in printed if line in shown] == shown


def test_the_workflow_passes_a_correct_script(cli):
    (workflow,) = blocks("docs/start.md", "yaml")
    commands = re.findall(r"- run: spmd-types (.*)", workflow)
    files = {"train.py": (ROOT / "examples" / "ddp.py").read_text()}
    assert [cli(*command.split(), files=files).status for command in commands] == [0, 0, 0]


def test_the_configuration_is_accepted_and_the_json_is_what_lint_prints(cli):
    (configuration,), (shown,) = blocks("docs/ci.md", "toml"), blocks("docs/ci.md", "json")
    script = "import torch.distributed as dist\ndist.all_reduce(x, async_op=True)\n"
    files = {"pyproject.toml": configuration, "train.py": script}
    assert json.loads(cli("lint", "--format=json", "train.py", files=files).out) == json.loads(
        shown
    )


def test_the_lines_from_an_integration_are_in_it():
    source = "".join(map(Path.read_text, ROOT.glob("spmd_types/_integrations/megatron/*.py")))
    excerpt = blocks("docs/integrations.md", "python")[-1]
    assert [line for line in excerpt.splitlines() if line not in source] == []
