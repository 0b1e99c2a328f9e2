"""Step boundaries and phases, noted without waiting for the device and read back later."""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from stepwatch.measure.counting import Count
from stepwatch.measure.device import Device


class TimedStep(NamedTuple):
    seconds: float
    """From the end of the step before, on the device's timeline; so steps add up to the whole time."""
    count: Count
    phases: dict[str, float]
    """Seconds by phase on the device's timeline. What no lap claimed is left out."""
    host_phases: dict[str, float]
    """The same on the host's clock: how long it took to queue the work, or to wait."""
    host_seconds: float


class Recorder:
    """Holds marks only until `drain` takes them, so its memory is bounded by how often that is called."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._clock, self._mark = device.clock, device.mark
        self._laps: list[tuple[str, float, Any]] = []
        self._steps: deque[tuple[list[tuple[str, float, Any]], float, Any, Count]] = deque()
        self._previous = (self._clock(), self._mark())

    def lap(self, phase: str) -> None:
        """The time since the last lap, or since the last step ended, belongs to `phase`."""
        self._laps.append((phase, self._clock(), self._mark()))

    def end_step(self, count: Count) -> None:
        if count.tokens is not None and isinstance(count.tokens, Tensor):
            count = count._replace(tokens=self.device.fetch(count.tokens))
        self._steps.append((self._laps, self._clock(), self._mark(), count))
        self._laps = []

    def drain(self) -> list[TimedStep]:
        """The steps that the device has finished. Never waits: synchronize first to get them all."""
        device, finished = self.device, []
        while self._steps and device.is_done(self._steps[0][2]):
            laps, end_time, end_mark, count = self._steps.popleft()
            start_time, start_mark = time, mark = self._previous
            phases: dict[str, float] = {}
            host_phases: dict[str, float] = {} if device.asynchronous else phases
            for phase, lap_time, lap_mark in laps:
                host_phases[phase] = host_phases.get(phase, 0.0) + lap_time - time
                if device.asynchronous:
                    phases[phase] = phases.get(phase, 0.0) + device.seconds_between(mark, lap_mark)
                time, mark = lap_time, lap_mark
            if count.tokens is not None and isinstance(count.tokens, Tensor):
                count = count._replace(tokens=int(count.tokens))
            seconds = device.seconds_between(start_mark, end_mark)
            finished.append(TimedStep(seconds, count, phases, host_phases, end_time - start_time))
            self._previous = (end_time, end_mark)
        return finished
