"""The process of one replay, as the command sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Collection

from .._launch.fork_server import Request, Surroundings
from .._launch.launcher import RankProcess
from .._script.files import journal
from .._script.records import RankResult
from .._script.watch import Watch
from .records import Replay, ReplayRequest


class ReplayProcess:
    """One that starts ahead of its turn keeps its output until then, as it may be dropped."""

    def __init__(self, request: ReplayRequest, *, is_ahead: bool = False) -> None:
        self.request, self.started_at = request, math.inf
        self._output = tempfile.TemporaryFile() if is_ahead else None  # noqa: SIM115
        here = dataclasses.replace(Surroundings.here(), directory=request.spec.directory)
        entry = Request(f"{__package__}.rank", "serve", here, ())
        self.rank = RankProcess(request.rank, entry, self._output)

    def start(self) -> None:
        self.rank.await_start()
        self.started_at = time.monotonic()  # By now torch has been imported.
        with contextlib.suppress(OSError):  # It has died, which the watch reports.
            self.rank.channel.send(self.request)

    def finish(
        self,
        watch: Watch,
        others: Collection[ReplayProcess],
        on_interim: Callable[[RankResult], None],
    ) -> Replay:
        """`others` run ahead, and may grow in number meanwhile."""
        request = self.request
        watch.show(request.rank, "starting")
        try:
            if self.rank.pid is None:
                self.start()
            result = watch.results_of(
                [self.rank], ahead=lambda: [each.rank for each in others], on_interim=on_interim
            )[request.rank]
        except KeyboardInterrupt:
            result = RankResult(failure="  while it was starting", was_interrupted=True)
        finally:
            self.close(shows_output=True)
        made = result if isinstance(result, Replay) else Replay(**vars(result), rank=request.rank)
        held_back = journal.changed_paths(request.overlay) if request.overlay else ()
        return dataclasses.replace(made, held_back=held_back)

    def close(self, *, shows_output: bool = False) -> None:
        self.rank.kill()
        self.rank.close()
        if self._output is not None:
            with self._output as output:
                if shows_output:
                    output.seek(0)
                    sys.stderr.flush()
                    with os.fdopen(2, "wb", closefd=False) as errors:
                        errors.writelines(output)
