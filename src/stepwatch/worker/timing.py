"""Warming a step up, and timing a window of steps. The clock is the device's, so tests can supply it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from stepwatch.analysis.warmup import MIN_STEPS, drift, is_steady
from stepwatch.engine.step import no_lap
from stepwatch.measure.contention import CoreWait
from stepwatch.measure.counting import Count, add_counts
from stepwatch.measure.device import Device
from stepwatch.measure.recorder import Recorder, TimedStep
from stepwatch.records.trials import FREE_PHASES_SECONDS, Schedule, Timing, Window

Feed = tuple[Sequence[Any], Count]
"""The batches of one step, and what they hold."""

MIN_TIMED_STEPS = 5
_MAX_CHOSEN_STEPS = 50_000
_REPORT_SECONDS = 0.25


class Timer:
    def __init__(
        self,
        step: Any,
        device: Device,
        report: Callable[..., None] = lambda stage, **figures: None,
        agree: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        """`agree` returns rank 0's value on every rank: all must run the same number of steps."""
        self._step, self._device, self._report, self._agree = step, device, report, agree

    def time(
        self, feeds: Sequence[Feed], period: int, schedule: Schedule, after_warm_up: Callable[[], None] = lambda: None
    ) -> Timing:
        """Warm up and time on `feeds`, in turn. Step times are expected to repeat every `period` steps."""
        source = cycle(feeds)
        warm = self.warm_up(source, period, schedule)
        after_warm_up()
        typical = typical_seconds(warm, period) if warm else None
        steps = schedule.steps or self._agree(_steps_in(schedule.seconds, typical, period))
        skipped_before = getattr(self._step, "skipped", 0)
        core_wait = CoreWait()
        phases = schedule.phases or (typical is not None and typical >= FREE_PHASES_SECONDS)
        window = self.window(islice(source, steps), "timing", steps=steps, phases=phases)
        skipped = getattr(self._step, "skipped", 0) - skipped_before
        return timing_of(warm, window, period, schedule, skipped, core_wait.share())

    def warm_up(self, source: Iterator[Feed], period: int, schedule: Schedule) -> list[float]:
        if schedule.warmup_steps is not None:
            count = schedule.warmup_steps
            return self.window(islice(source, count), "warming up", steps=count).step_seconds if count else []
        seconds: list[float] = []
        more = period
        while more:
            seconds += self.window(islice(source, more), "warming up").step_seconds
            more = self._agree(self._more_warm_up(seconds, period, schedule))
        return seconds

    def _more_warm_up(self, seconds: list[float], period: int, schedule: Schedule) -> int:
        spent = sum(seconds[period:])  # The first pass may be minutes of compiling.
        # While a float16 loss scale is still falling, steps skip the optimizer and look too fast.
        is_skipping = getattr(self._step, "skipped", 0) and self._step.updates < 3 and len(seconds) < 40
        if len(seconds) >= max(MIN_STEPS, 2 * period) and not is_skipping:
            # Clocks and thread pools take a moment to come up, however short the step.
            long_enough = spent >= min(0.2, schedule.seconds / 4) or len(seconds) >= _MAX_CHOSEN_STEPS
            out_of_patience = spent >= max(5.0, 3 * schedule.seconds) and len(seconds) >= 15
            if out_of_patience or (long_enough and is_steady(_levelled(seconds, period))):
                return 0
        return period * max(1, len(seconds) // period // 4)

    def window(self, feeds: Iterable[Feed], stage: str, *, steps: int | None = None, phases: bool = False) -> Window:
        step, device, clock = self._step, self._device, self._device.clock
        self._report(stage, at_most_every=_REPORT_SECONDS)
        device.synchronize()
        recorder = Recorder(device)
        step.lap = recorder.lap if phases else no_lap
        timed: list[TimedStep] = []
        next_report = clock() + _REPORT_SECONDS
        for done, (batches, count) in enumerate(feeds, 1):
            step(batches)
            recorder.end_step(count)
            if clock() > next_report:
                recent = recorder.drain()
                timed += recent
                self._report(stage, done=done, steps=steps, samples_per_sec=_rate(recent))
                next_report = clock() + _REPORT_SECONDS
        device.synchronize()
        step.lap = no_lap
        return _window_of(timed + recorder.drain())


def timing_of(
    warm: Sequence[float], window: Window, period: int, schedule: Schedule, skipped: int, core_wait: float | None
) -> Timing:
    timed = window.step_seconds
    if schedule.warmup_steps is None:
        settled = is_steady(_levelled(warm, period))
    else:  # The count was not ours, so ask whether the window itself still began slowly.
        settled = not _starts_slowly(_levelled(timed, period))
    return Timing(
        window=window,
        first_step_seconds=(warm or timed)[0],
        warmup_steps=len(warm),
        warmup_seconds=sum(warm),
        settled=settled,
        core_wait_share=core_wait,
        drift=drift([sum(timed[start : start + period]) for start in range(0, len(timed) - period + 1, period)]),
        skipped_steps=skipped,
    )


def joined(windows: Sequence[Window]) -> Window:
    phase_seconds: Counter[str] = Counter()
    for window in windows:
        phase_seconds.update(window.phase_seconds)
    total: Any = add_counts(Count(window.samples, window.tokens, window.token_slots) for window in windows)
    return Window(
        seconds=sum(window.seconds for window in windows),
        step_seconds=[step for window in windows for step in window.step_seconds],
        samples=total.samples,
        tokens=total.tokens,
        token_slots=total.token_slots,
        phase_seconds=dict(phase_seconds),
    )


def typical_seconds(warm: Sequence[float], period: int) -> float:
    """A step's time at the end of the warm-up."""
    return fmean(warm[-period * max(1, len(warm) // period // 3) :])


def _steps_in(seconds: float, step_seconds: float | None, period: int) -> int:
    wanted = 40 if step_seconds is None else min(_MAX_CHOSEN_STEPS, seconds / max(step_seconds, 1e-9))
    return period * math.ceil(max(MIN_TIMED_STEPS, round(wanted)) / period)


def _levelled(seconds: Sequence[float], period: int) -> Sequence[float]:
    """Each step against the latest on the same batch, so that batches of other sizes do not look like a trend."""
    if period == 1:
        return seconds
    latest = {index % period: value for index, value in enumerate(seconds)}
    return [value / (latest[index % period] or 1) for index, value in enumerate(seconds)]


def _starts_slowly(seconds: Sequence[float]) -> bool:
    """Whether the first steps are the slowest, and by enough to move the mean by a tenth."""
    head = max(1, len(seconds) // 5)
    rest = seconds[head:]
    return bool(rest) and seconds[0] > max(rest) and fmean(seconds) > 1.1 * fmean(rest)


def _rate(steps: Sequence[TimedStep]) -> float | None:
    seconds = sum(step.seconds for step in steps)
    return sum(step.count.samples or 0 for step in steps) / seconds or None if seconds else None


def _window_of(steps: Sequence[TimedStep]) -> Window:
    phase_seconds: Counter[str] = Counter()
    for step in steps:
        phase_seconds.update(step.phases)
    total: Any = add_counts(step.count for step in steps) if steps else Count(0)
    return Window(
        seconds=sum(step.seconds for step in steps),
        step_seconds=[step.seconds for step in steps],
        samples=total.samples,
        tokens=total.tokens,
        token_slots=total.token_slots,
        phase_seconds=dict(phase_seconds),
    )
