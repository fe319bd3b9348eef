"""Files as people save them, and sources that nobody should write."""

# ruff: noqa: SIM905

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd_types._lint.linter import lint_file
from spmd_types._lint.source.reading import LARGEST_SOURCE

HEAD = "import torch, torch.distributed as dist, spmd_types as spmd\n"
FAULTY = HEAD + "def f(é):\n    é = 'é'; dist.all_reduce(é, async_op=True)\n"


def findings(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return lint_file(str(path))


def notebook(*cells):
    listed = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *listed]})


@pytest.mark.parametrize(
    ("data", "line", "column"),
    [
        (FAULTY.encode(), 3, 14),
        (codecs.BOM_UTF8 + FAULTY.encode(), 3, 14),
        (FAULTY.replace("\n", "\r\n").encode(), 3, 14),
        (FAULTY.replace("\n", "\r").encode(), 3, 14),
        (FAULTY.replace("    ", "\t").encode(), 3, 11),
        (FAULTY.rstrip().encode(), 3, 14),
        (("\f\n" + FAULTY).encode(), 4, 14),
        (("# -*- coding: latin-1 -*-\n" + FAULTY).encode("latin-1"), 4, 14),
    ],
)
def test_encodings_and_line_ends(tmp_path, data, line, column):
    (found,) = findings(tmp_path / "a.py", data)
    assert (found.code, found.location.line, found.location.column) == ("SPMD505", line, column)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.py", b"def f(:\n", "syntax error"),
        ("a.py", FAULTY.encode("utf-16"), "UTF-16"),
        ("a.py", FAULTY.encode("latin-1"), "not valid utf-8"),
        ("a.py", b"# coding: klingon\n", "klingon"),
        ("a.py", b"# coding: hex\n", "hex"),
        ("a.py", b"x = 1\0", "null"),
        ("a.py", b"x = " + b"(" * 5000 + b")" * 5000, "nested"),
        ("a.py", b"#" * (LARGEST_SOURCE + 1), "larger than 8 MiB"),
        ("a.ipynb", b"print(1)", "not a notebook"),
        ("a.ipynb", b'{"cells": [{"cell_type": "Code"}]}', "cell 1 has the type 'Code'"),
        ("a.ipynb", b"[]", "list of cells"),
        ("a.ipynb", b"[" * 100_000, "nested"),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "source": 3}]}', "cell 1"),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "source": "\\ud800"}]}', "surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_name_the_cause(tmp_path, name, data, words):
    (found,) = findings(tmp_path / name, data)
    assert (found.code, found.severity) == ("SPMD501", "error")
    assert words in found.message


def test_types_flow_between_the_cells_of_a_notebook(tmp_path):
    cells = notebook(
        "%load_ext autoreload\n!pip install spmd-types\n" + HEAD,
        "if x:\n    !ls\n    y = (1\n% 2)\n!ls\n" * 500,
        "%%bash\nif true; then ls; fi",
        "%%time\nspmd.assert_type(x, spmd.P)",
        "files = !ls\nx.exp()",
    )
    (found,) = findings(tmp_path / "a.ipynb", cells)
    assert (found.code, found.location.cell, found.location.line) == ("SPMD103", 6, 2)
    assert "cell 5, line 2" in found.notes[0]


def test_a_broken_cell_hides_nothing_in_the_others(tmp_path):
    cells = notebook("import torch.distributed as d", "def f(:", "d.all_reduce(x, async_op=True)")
    found = [(each.code, each.location.cell) for each in findings(tmp_path / "a.ipynb", cells)]
    assert found == [("SPMD501", 3), ("SPMD505", 4)]


def test_a_result_that_a_cell_displays_is_not_dropped(tmp_path):
    call = "spmd.all_reduce(x, 'tp', dst=spmd.R)\n"
    (found,) = findings(tmp_path / "a.ipynb", notebook(HEAD, call + call + "# Shown.", call))
    assert (found.code, found.location.cell, found.location.line) == ("SPMD503", 3, 1)


def nested(header, depth):
    lines = [" " * level + header for level in range(1, depth + 1)]
    return "\n".join([*lines, " " * (depth + 1) + "x = spmd.convert(x + 1, g, src=a, dst=spmd.P)"])


PATHOLOGICAL = {
    "long sum": " y = " + " + ".join(["x"] * 900),
    "long chain": " y = x" + ".t()" * 600,
    "long path": " y = x" + ".a" * 900,
    "long elif": " if dist.get_rank() == 0: pass\n" + " elif g: dist.barrier()\n" * 400,
    "deep loops": nested("for x in x:", 19),
    "deep branches": nested("if dist.get_rank() == 0:", 90),
    "deep functions": nested("def f(x):", 90),
    "doubling lists": " x = [x, x]\n" * 200,
    "growing names": " g = g.group\n" * 3000,
    "many variables": "".join(f" x{n} = x * 2 if g else x\n" for n in range(1500)),
    "doubling calls": " f0(x)\n"
    + "".join(f"def f{n}(x):\n" + f" x = f{n + 1}(x)\n" * 9 + " return x\n" for n in range(40))
    + "def f40(x): dist.barrier()",
    "many rank tests": " if dist.get_rank() == 0: return\n dist.barrier()\n" * 1000,
    "many handles": " h = dist.irecv(x)\n h.wait()\n" * 3000,
    "circular tests": " a = "
    + "b or " * 300
    + "b\n b = "
    + "a or " * 300
    + "a\n if a: dist.barrier()",
    "circular names": " pass\na = b\nb = a\nclass A(B): pass\nclass B(A): pass\n"
    "if a(): dist.barrier(b)",
}


@pytest.mark.parametrize("name", PATHOLOGICAL)
def test_pathological_code_does_not_hide_the_rest(tmp_path, name):
    text = FAULTY + "def g(x, g):\n spmd.assert_type(x, spmd.P)\n" + PATHOLOGICAL[name]
    codes = [found.code for found in findings(tmp_path / "a.py", text)]
    assert codes[0] == "SPMD505"


def test_a_function_that_is_not_followed_is_reported(tmp_path):
    text = HEAD + "def g(x):\n spmd.assert_type(x, spmd.P)\n" + PATHOLOGICAL["long sum"]
    (found,) = findings(tmp_path / "a.py", text)
    assert (found.code, found.severity) == ("SPMD506", "warning")


def test_a_file_has_a_budget_of_steps_too(tmp_path, monkeypatch):
    monkeypatch.setattr("spmd_types._lint.types.expressions.MOST_STEPS", 1000)
    monkeypatch.setattr("spmd_types._lint.linter.MOST_STEPS_IN_A_FILE", 2000)
    calls = "".join(
        f"def g{n}(x):\n" + f" x = g{n + 1}(x)\n" * 12 + " return x\n" for n in range(40)
    )
    text = FAULTY + calls + "def g40(x): return spmd.all_reduce(x, 'dp', dst=spmd.R)\n"
    found = findings(tmp_path / "a.py", text)
    assert [each.code for each in found] == ["SPMD505"] + ["SPMD506"] * 3
    assert "the rest of this file" in found[-1].message


@pytest.mark.parametrize("name", ["a.py", "a.ipynb"])
def test_a_huge_table_is_not_parsed(tmp_path, monkeypatch, name):
    def saved(text):
        cell = {"cell_type": "code", "source": text}
        return text if name == "a.py" else json.dumps({"cells": [cell]})

    table = "T = [" + "1," * 250_000 + "]\n"
    with monkeypatch.context() as patch:
        patch.delattr("spmd_types._lint.source.reading._parse")
        assert not findings(tmp_path / name, saved(table))
        (found,) = findings(tmp_path / name, saved(FAULTY + table))
    assert found.code == "SPMD501" and "more than 500,000 words and signs" in found.message


def test_a_huge_file(tmp_path):
    function = "def f{}(x):\n return spmd.assert_type(x, spmd.P).exp()\n"
    assert (
        len(findings(tmp_path / "a.py", HEAD + "".join(map(function.format, range(3000))))) == 3000
    )


ATOMS = st.sampled_from(
    "x y g self self.a x.grad 0 -1 None True 'tp' ... spmd.P spmd.R spmd.I spmd.V dist.get_rank()"
    " g.rank() f C dist spmd [] {} é".split()
)
CALLEES = st.sampled_from(
    """spmd.all_reduce spmd.convert spmd.shard spmd.redistribute spmd.assert_type spmd.mutate_type
    spmd.S spmd.rules.convert spmd.typed_collective dist.all_reduce dist.barrier dist.irecv
    dist.all_gather dist.get_rank torch.cat torch.where torch.div torch.nn.functional.linear
    torch.autograd.backward x.add_ x.backward x.exp y.append g.get_group f self.f C.apply
    int""".split()
)
KEYWORDS = st.sampled_from(
    ["", "src=", "dst=", "group=", "async_op=", "inplace=", "rounding_mode=", "out=", "**"]
)
SHAPES = st.sampled_from(
    "({} + {})|({} * {})|({} == {})|({} in {})|({} and {})|({} if g else {})|[{}, {}]|({}, *{})|"
    "{{{}: {}}}|({})[{}]|[{} for x in {}]|(lambda x={}: {})|(y := {} or {})|(not {}, -{})".split(
        "|"
    )
)


def _call(callee, positional, keywords):
    named = sorted(
        (key + value for key, value in keywords.items() if key), key=lambda k: k[0] == "*"
    )
    return f"{callee}({', '.join([*positional, *named])})"


EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds(str.format, SHAPES, inner, inner)
        | st.builds(
            _call,
            CALLEES,
            st.lists(inner | st.just("*x"), max_size=3),
            st.dictionaries(KEYWORDS, inner, max_size=2),
        )
    ),
    max_leaves=5,
)
SIMPLE = st.builds(
    str.format,
    st.sampled_from(
        "{}|x = {}|y = {}|g = {}|x += {}|x, *y = {}|self.a = {}|x[0] = {}|return {}|x: int = {}|"
        "yield {}|assert {}|del x|break|continue|raise|global y".split("|")
    ),
    EXPRESSIONS,
)
HEADERS = st.sampled_from(
    [
        "if {}:\n{}\nelse:\n{}",
        "for x in {}:\n{}\nelse:\n{}",
        "while {}:\n{}\n{}",
        "with {} as y:\n{}\n{}",
        "{}\ntry:\n{}\nexcept E as x:\n{}\nfinally:\n pass",
        "def f(x, g={}, *y):\n{}\n{}",
        "@{}\nclass C(torch.autograd.Function):\n"
        " def forward(self, x, g):\n  {}\n def backward(x):\n  {}",
    ]
)


def _compound(header, expression, *blocks):
    margin = "  " if "class" in header else ""
    indented = (" " + block.replace("\n", "\n " + margin) for block in blocks)
    return header.format(expression, *indented)


BLOCKS = st.recursive(
    st.lists(SIMPLE, min_size=1, max_size=3).map("\n".join),
    lambda inner: st.builds(_compound, HEADERS, EXPRESSIONS, inner, inner),
    max_leaves=4,
)


@settings(max_examples=200)
@given(BLOCKS)
def test_any_program_gets_a_result(lint, block):
    code = "def f(x, y, g):\n assert_type(x, P)\n " + block.replace("\n", "\n ")
    for found in lint(code):
        assert found.code != "SPMD506"
        assert 1 < found.location.line <= code.count("\n") + 2


@given(st.binary(max_size=40) | st.text(max_size=40).map(str.encode), st.integers(0, len(FAULTY)))
def test_any_bytes_get_a_result(tmp_path_factory, noise, at):
    data = FAULTY[:at].encode() + noise + FAULTY[at:].encode()
    for found in findings(tmp_path_factory.getbasetemp() / "noise.py", data):
        assert str(found).startswith(("error[SPMD50", "warning[SPMD50"))
