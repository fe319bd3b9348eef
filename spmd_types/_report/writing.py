"""A report's folder."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from .._output.formats import Outcome
from .render.page import as_page
from .render.snapshot import as_snapshot
from .render.trace import as_trace
from .views import Job, fold_ranks

PAGE: Final = "index.html"
_FILES: Final = ("trace.json", "memory.pickle", PAGE)


class ReportError(OSError):
    """A report cannot be written."""


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    """Call it before any long work. The result stays right if the program changes directory."""
    if not os.fspath(folder):
        raise ReportError("cannot write the report: the name of its folder is empty")
    path = Path(folder).absolute()
    try:
        if path.exists() and not path.is_dir():
            raise OSError("it is not a folder")
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise OSError("the folder is not writable")
        for name in _FILES:
            if (path / name).is_dir():
                raise OSError(f"{name} is a folder")
    except (OSError, ValueError) as error:
        raise _refusal(folder, error) from None
    return path


def write_report(folder: Path, outcome: Outcome, jobs: Sequence[Job]) -> None:
    """No file is replaced until all are written. Others in the folder are left alone."""
    views = fold_ranks(jobs)
    title = ", ".join(job.name or job.title for job in jobs)
    contents = as_trace(views), as_snapshot(views), as_page(title, outcome, views)
    drafts = [folder / f".{name}.{secrets.token_hex(4)}.new" for name in _FILES]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for draft, content in zip(drafts, contents, strict=True):
            with open(draft, "xb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
        for draft, name in zip(drafts, _FILES, strict=True):
            os.replace(draft, folder / name)
    except OSError as error:
        raise _refusal(folder, error) from None
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()


def _refusal(folder: str | os.PathLike[str], error: Exception) -> ReportError:
    reason = getattr(error, "strerror", None) or error
    return ReportError(f"cannot write the report to {os.fspath(folder)}: {reason}")
