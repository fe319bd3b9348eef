"""How long `spmd-types lint` takes, next to `ast.parse` of the same files.

    python benchmarks/lint.py [PATH ...]

The default is the installed `torch/distributed`. The linter's time is that of the whole command in
this process, from finding the files to printing. The parser is given texts that are already read.
"""

import argparse
import ast
import contextlib
import importlib.util
import io
import json
import time
import warnings
from pathlib import Path

from spmd_types._cli.config import Config
from spmd_types._cli.files import find_sources
from spmd_types._cli.main import main as spmd_types


def cpu_seconds(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def parse(texts):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for text in texts:
            with contextlib.suppress(SyntaxError):
                ast.parse(text)


def lint(path):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        spmd_types(["lint", "--format", "json", path])
    return json.loads(output.getvalue())["summary"]


def measure(path, repeats):
    files = [Path(file) for file in find_sources([path], Config(Path.cwd()))]
    texts = [file.read_bytes() for file in files if file.suffix == ".py"]
    parsing, linting = [], []
    for _ in range(repeats):
        parsing.append(cpu_seconds(lambda: parse(texts))[0])
        seconds, summary = cpu_seconds(lambda: lint(path))
        linting.append(seconds)
    lines = sum(text.count(b"\n") for text in texts)
    print(
        f"{Path(path).name}: {len(files)} files, {lines} lines; ast.parse {min(parsing):.2f} s, "
        f"lint {min(linting):.2f} s ({min(linting) / min(parsing):.2f}x); "
        f"{summary['errors']} errors, {summary['warnings']} warnings"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch = Path(importlib.util.find_spec("torch").origin).parent
    for path in options.paths or [str(torch / "distributed")]:
        measure(path, options.repeats)


if __name__ == "__main__":
    main()
