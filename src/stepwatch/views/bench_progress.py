"""What `bench` says on stderr while it works."""

import time

from stepwatch.records.bench import BenchResult
from stepwatch.views.numbers import duration, number
from stepwatch.views.status import StatusLine


class SweepProgress(StatusLine):
    def __init__(self) -> None:
        super().__init__()
        self.rows = 0
        self._row = self._trial = ""
        self._row_started = time.monotonic()
        self._number = 0
        self._row_seconds: list[float] = []

    def start_row(self, number: int, title: str) -> None:
        self._number = number
        self._row_started = self._last_line = time.monotonic()
        self._row = f"[{number + 1}/{self.rows}] {title}"

    def start_trial(self, batch_size: int | None, ranks: int, repeat: int, repeats: int) -> None:
        parts = [batch_size and f"batch {batch_size}", ranks > 1 and f"{ranks} ranks"]
        parts.append(repeats > 1 and f"repeat {repeat + 1}/{repeats}")
        self._trial = "".join(f", {part}" for part in parts if part)
        self.update("starting")

    def update(self, stage: str, done: int = 0, steps: int | None = None, samples_per_sec: float | None = None) -> None:
        line = f"{self._row}{self._trial}: {stage}" if self._row else stage.capitalize()
        line += f" {done}/{steps}" if done and steps else ""
        line += f", {number(samples_per_sec)} samples/s" if samples_per_sec else ""
        if len(self._row_seconds) >= 2:
            left = (self.rows - self._number) * sum(self._row_seconds) / len(self._row_seconds)
            line += f" (about {duration(left)} left)"
        self.show(line)

    def finish_row(self, result: BenchResult, *, resumed: bool) -> None:
        if not resumed:
            self._row_seconds.append(time.monotonic() - self._row_started)
        if result.error is not None:
            outcome = f"{'skipped' if result.error_kind == 'skipped' else 'failed'}. {result.error}"
            outcome += f"\n{result.traceback.rstrip()}" if result.traceback else ""
        elif result.samples_per_sec is not None:
            outcome = f"{number(result.samples_per_sec)} samples/s"
        else:
            outcome = "done"
        self.say(f"{self._row}{' (already done)' if resumed else ''}: {outcome}")
