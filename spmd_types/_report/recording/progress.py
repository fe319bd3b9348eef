"""The step and the phase that a program is in."""

from __future__ import annotations

from ..._torch.private import in_backward
from ..records import StepPhase


class Progress:
    """A step ends with the update that follows a backward, and the next begins there."""

    def __init__(self) -> None:
        self.completed = 0
        self._step = 0
        self._phase = StepPhase.SETUP
        self._has_gradients = False
        self._is_updating = False

    @property
    def phase(self) -> StepPhase:
        return StepPhase.BACKWARD if in_backward() else self._phase

    def step(self) -> int:
        """That of a kernel that runs now. A second optimizer's belongs with the first's."""
        if self._phase not in (StepPhase.SETUP, StepPhase.OPTIMIZER):
            self._step = self.completed + 1
        return self._step

    def computes(self) -> None:
        """A module is called, or autograd records an op."""
        if not in_backward():
            self._phase = StepPhase.FORWARD

    def backward_ends(self) -> None:
        if not in_backward():
            self._has_gradients = True
            self._phase = StepPhase.OPTIMIZER if self._is_updating else StepPhase.REDUCTION

    def update_starts(self) -> None:
        if not in_backward():
            self._is_updating, self._phase = True, StepPhase.OPTIMIZER

    def update_ends(self) -> None:
        if not in_backward():
            self.completed += self._has_gradients
            self._is_updating = self._has_gradients = False
            self._phase = StepPhase.BETWEEN if self.completed else StepPhase.SETUP
