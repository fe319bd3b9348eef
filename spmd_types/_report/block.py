"""`typecheck(report=DIR)`: recording a block, and writing its report when it ends."""

from __future__ import annotations

import os
from collections.abc import Mapping

import torch.distributed as dist

from .._core.diagnostics.errors import SpmdTypeError
from .._core.diagnostics.locations import user_location
from .._output.formats import Outcome
from .._script.files.own import let_through
from .hardware import Hardware
from .recording.recorder import ReportRecorder
from .views import Job
from .writing import prepare_folder, write_report


class BlockReport(ReportRecorder):
    inherits = True

    def __init__(
        self, folder: str | os.PathLike[str], hardware: Mapping[str, object] | None
    ) -> None:
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"`report` must be the path of a folder, got {folder!r}")
        if not (hardware is None or isinstance(hardware, Mapping)):
            raise TypeError(f"`hardware` must be a dict of figures, got {hardware!r}")
        super().__init__()
        self._hardware = None if hardware is None else Hardware.of(hardware)
        let_through(folder)
        self._folder = prepare_folder(folder)
        self._title = str(user_location() or "typecheck")
        self._rank, self._world_size, self._is_fake = 0, 1, False
        self._note_job()

    def _note_job(self) -> None:
        """The block may make the process group, or destroy it."""
        if dist.is_initialized():
            self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
            self._is_fake = dist.get_backend() == "fake"

    def _note_mesh(self) -> None:
        super()._note_mesh()
        if self._world_size == 1:
            self._note_job()

    def on_exit(self, error: BaseException | None) -> None:
        super().on_exit(error)
        self._note_job()
        recording, found = self.result(), self.findings.diagnostics
        if isinstance(error, SpmdTypeError):
            known = {(each.code, each.location) for each in found}
            if (error.diagnostic.code, error.diagnostic.location) not in known:
                found.append(error.diagnostic)
        is_imagined = self._is_fake or recording.device == "meta"
        hardware = self._hardware or (Hardware() if is_imagined else None)
        job = Job(self._title, self._world_size, {self._rank: recording}, hardware)
        failed = isinstance(error, Exception) and not isinstance(error, SpmdTypeError)
        is_first = self._rank == 0 or self._is_fake
        folder = self._folder if is_first else self._folder / f"rank-{self._rank}"
        summary = self.findings.summary
        verdict = summary.parameters.despite(found)
        found += filter(None, [verdict.warning()])
        write_report(folder, Outcome(tuple(found), summary, failed=failed, verdict=verdict), [job])
