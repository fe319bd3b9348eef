"""Every Python block of the README and the manual runs, in order, in one namespace for each page.

`<!-- no-run -->` before a block marks a fragment; `<!-- raises: CODE -->`, one that must fail.
"""

import re
import sys
import types

import pytest
import torch.distributed as dist

import spmd_types as spmd
from tests.helpers import ROOT

BLOCK = re.compile(r"(?:<!-- (no-run|raises: \w+) -->\n+)?^```python\n(.*?)^```", re.S | re.M)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []
