"""Showing a replayed rank the files that ranks replayed before it wrote.

It starts from the user's real files, as they did. It sees what one of them wrote before a
collective once it comes to that collective itself: "rank 0 saves, barrier, all load" works, and
no rank resumes from a checkpoint that rank 0 saves later.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Iterable, Sequence

from .._script.files import journal
from .._script.files.journal import Action, Change
from .._script.files.overlay import Overlay
from .._torch.patching import Original, for_good


class Handover:
    def __init__(
        self, overlay: Overlay, earlier_folders: Sequence[str], groups: Iterable[object]
    ) -> None:
        """`groups` has the keys of this rank's groups, and grows as the script makes them."""
        self._overlay, self._own_journal = overlay, journal.open_to_append(overlay.folder)
        self._journals = [collections.deque(journal.read(each)) for each in earlier_folders]
        self._meetings = [
            {change.path for change in changes if change.action is Action.MEET}
            for changes in self._journals
        ]

        @for_good.wrap(time, "sleep")
        def sleep(original: Original, seconds: float) -> None:
            """The script may be waiting for a file."""
            if threading.current_thread() is threading.main_thread():
                own = set(map(str, groups))
                for changes in self._journals:
                    while changes and not (
                        changes[0].action is Action.MEET and changes[0].detail in own
                    ):
                        self._repeat(changes.popleft())
            original(seconds)

    def meet(self, group: object, number: int) -> None:
        call = f"{group} {number}"
        journal.write(self._own_journal, Change(Action.MEET, call, str(group)))
        for changes, meetings in zip(self._journals, self._meetings, strict=True):
            while call in meetings and changes:
                change = changes.popleft()
                if change.action is Action.MEET:
                    meetings.discard(change.path)
                else:
                    self._repeat(change)

    def _repeat(self, change: Change) -> None:
        # This rank may have made the same folder, or removed the same file.
        with contextlib.suppress(OSError):
            self._overlay.repeat(change)
