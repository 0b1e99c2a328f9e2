"""The phases of the step in progress. Some are known only in hindsight, so its laps can be rewritten."""

from typing import Any

from stepwatch.measure.device import Device
from stepwatch.measure.recorder import Recorder
from stepwatch.records.steplog import EVALUATION

MAX_LAPS = 20_000


class Timeline:
    def __init__(self, device: Device) -> None:
        self.recorder = Recorder(device)
        self.phase = "other"
        self.resting = "other"
        """What time between the other phases is: the optimizer's, while it runs a closure."""
        self.returned: tuple[float, Any] | None = None
        """When the last model call ended. Forward ends there, unless a loss and its backward pass follow."""
        self.evaluation_from: int | None = None
        self.fetch_position = 0
        """Where the wait for the latest batch began."""
        self.cut = 0
        """The laps up to the latest update, with which the step ends unless another optimizer has a turn."""
        self.era = 0
        """Goes up when positions in the laps that were noted earlier must no longer be rewritten."""

    def switch(self, phase: str) -> None:
        returned = self.returned
        if returned is not None:
            self.returned = None
            if phase != "forward" and phase != "backward":
                self.recorder.laps.append((self.phase, *returned))
                self.phase = self.resting
        if phase != self.phase:
            self.recorder.lap(self.phase)
            self.phase = phase

    def position(self) -> int:
        return len(self.recorder.laps)

    def evaluated(self, position: int) -> None:
        """All from `position` up to now was evaluation; and so was the gap, if evaluation came just before."""
        if self.evaluation_from is None or position < self.evaluation_from:
            self.evaluation_from = position
        laps = self.recorder.laps
        if self.returned is not None:
            end = self.returned
        elif len(laps) > self.evaluation_from and self.phase == self.resting:
            end = laps[-1][1:]
        else:
            end = self.recorder.now()
        laps[self.evaluation_from :] = [(EVALUATION, *end)]
        self.phase, self.returned = self.resting, None

    def trained(self) -> None:
        self.evaluation_from = None
        self.era += 1

    def updated(self) -> None:
        self.switch("other")
        self.evaluation_from, self.cut = None, len(self.recorder.laps)
        self.era += 1

    def step_taken(self) -> None:
        """The laps up to the cut have left the recorder."""
        self.evaluation_from, self.cut, self.fetch_position = None, 0, 0
        self.era += 1

    def trim(self) -> None:
        """Bound the memory of a step that never ends, at the cost of its phases."""
        if len(self.recorder.laps) > self.cut + MAX_LAPS:
            self.recorder.laps[self.cut :] = [("other", *self.recorder.laps[-1][1:])]
            self.trained()
