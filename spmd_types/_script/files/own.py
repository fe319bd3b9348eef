"""The folders of this package's own output, which an overlay leaves alone."""

from __future__ import annotations

import os
from typing import Final

own_folders: Final[list[str]] = []


def let_through(folder: str | os.PathLike[str]) -> None:
    own_folders.append(os.path.realpath(folder))
