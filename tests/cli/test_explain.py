"""Every code is explained, and its examples do what the explanation says."""

import functools
import runpy
import shlex
import textwrap
import warnings

import pytest

from spmd_types._cli import catalogue
from spmd_types._cli.commands import explain
from spmd_types._core.diagnostics.codes import CODES, Code
from spmd_types._core.diagnostics.errors import SpmdTypeError, SpmdTypeWarning
from spmd_types._lint.linter import lint_source
from spmd_types._lint.source.reading import Source
from spmd_types.testing import verify
from tests.helpers import ROOT

ENTRIES = [entry for code in Code if (entry := catalogue.explanation(code))]


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.code.id)


def checker_codes(example, tmp_path):
    path = tmp_path / "example.py"
    path.write_text(catalogue.IMPORTS + example)
    raised = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SpmdTypeWarning)
        try:
            runpy.run_path(str(path))
        except SpmdTypeError as error:
            raised.append(error)
    warned = [each.message for each in caught if isinstance(each.message, SpmdTypeWarning)]
    return {each.diagnostic.code for each in (*warned, *raised)}


def test_every_code_has_an_explanation():
    assert {path.stem for path in catalogue.FOLDER.iterdir()} == set(CODES)


@each([entry for entry in ENTRIES if entry.needs_ranks])
def test_examples_under_verify(entry):
    def codes(example):
        printed = []
        collecting = functools.partial(verify, on_error="collect")
        names = {"__name__": "example"}
        exec(catalogue.IMPORTS, names)
        exec(example, names | {"verify": collecting, "print": printed.append})
        return {found.code for found in printed[0].diagnostics}

    assert codes(entry.faulty) == {entry.code.id}
    assert codes(entry.fixed) == set()


@each([entry for entry in ENTRIES if not (entry.command or entry.needs_ranks)])
def test_examples_under_the_checker(entry, tmp_path):
    assert checker_codes(entry.faulty, tmp_path) == {entry.code.id}
    assert checker_codes(entry.fixed, tmp_path) == set()


@each([entry for entry in ENTRIES if not entry.command])
def test_the_linter_agrees_or_is_silent(entry):
    def linted(example):
        return {each.code for each in lint_source(Source("a.py", catalogue.IMPORTS + example))}

    assert linted(entry.faulty) <= {entry.code.id}
    assert linted(entry.fixed) == set()


@each([entry for entry in ENTRIES if entry.command])
def test_examples_under_their_command(entry, cli):
    _, command, *arguments = shlex.split(entry.command)

    def codes(example):
        ran = cli(command, "--format", "json", *arguments, files={"example.py": example})
        # Those for `run` are too short to train.
        return ran.status, set(ran.codes) - ({"SPMD706"} if command == "run" else set())

    assert codes(entry.faulty)[1] == {entry.code.id}
    assert codes(entry.fixed) == (0, set())


def test_the_manual_is_up_to_date():
    page = ROOT / "docs" / "diagnostics.md"
    is_current = page.read_text("utf-8") == explain.page() + "\n"
    assert is_current, "run: python -m spmd_types explain --markdown > docs/diagnostics.md"


@pytest.mark.parametrize("spelling", ["SPMD001", "spmd001", "001", "1"])
def test_explain_one_code(cli, spelling):
    entry = catalogue.explanation(Code.ASSERTION_FAILED)
    ran = cli("explain", spelling)
    assert ran.status == 0
    assert ran.out.startswith(f"error[SPMD001]: {entry.code.title}\n\n{entry.prose}")
    assert all(textwrap.indent(text, "    ") in ran.out for text in (entry.faulty, entry.fixed))


def test_explain_lists_the_codes(cli):
    assert [line.split()[0] for line in cli("explain").out.splitlines()] == sorted(CODES)


def test_explain_an_unknown_code(cli):
    ran = cli("explain", "SPMD999")
    assert (ran.status, ran.out) == (2, "")
    assert "no code `SPMD999`" in ran.err
