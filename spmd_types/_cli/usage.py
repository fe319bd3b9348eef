"""How a command ends."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Final

EXIT_CLEAN: Final = 0
EXIT_FINDINGS: Final = 1
EXIT_FAILED: Final = 2
"""Bad usage, or a script that failed."""
EXIT_INTERRUPTED: Final = 130


class UsageError(Exception):
    """The command cannot do what was asked. Its message is shown without a traceback."""


def require(package: str, purpose: str) -> ModuleType:
    """Import a dependency that an install with `--no-deps` lacks."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package.partition(".")[0]:
            raise
        raise UsageError(
            f"{purpose} needs the package `{error.name}`: pip install {error.name}"
        ) from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean `{close[0]}`?" if close else ""
