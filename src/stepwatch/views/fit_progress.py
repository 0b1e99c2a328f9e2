"""What `fit` says on stderr while it trains: a bar on a terminal, plain lines in a log."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from stepwatch.views.numbers import duration, number, size
from stepwatch.views.text import printable

BAR_WIDTH = 12
TERMINAL_SECONDS = 0.25
LOG_SECONDS = 10.0


class Status(NamedTuple):
    step: int
    total_steps: int | None
    epoch: int
    """From 0."""
    epochs: int | None
    averages: Mapping[str, float]
    learning_rate: float | None
    samples_per_sec: float | None
    seconds_left: float | None
    share_done: float | None
    peak_memory_bytes: int | None


def time_left(done: int, total: int, seconds: float) -> float | None:
    """At the pace at which `done` of `total` steps took `seconds`."""
    return max(0, total - done) * seconds / done if done > 0 else None


def named_values(values: Mapping[str, float]) -> list[str]:
    return [f"{name} {_value(value)}" for name, value in values.items()]


class FitProgress:
    def __init__(self, quiet: bool) -> None:
        self._stream = None if quiet else sys.stderr
        self.is_shown = self._stream is not None
        self.is_terminal = self._stream is not None and self._stream.isatty()
        self._shown = ""

    def show(self, status: Status) -> None:
        if self.is_terminal:
            self._draw(_bar_line(status, self._width()))
        else:
            self.say("  ".join(text for _, text in _fields(status)))

    def say(self, text: str) -> None:
        """A line that stays, above the bar."""
        bar = self._shown
        self._draw("")
        self._write(printable(text) + "\n")
        self._draw(bar)

    def close(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if line or self._shown:
            self._write(f"\r{line.ljust(min(len(self._shown), self._width()))}\r")
            self._shown = line

    def _width(self) -> int:
        with suppress(OSError, ValueError, AttributeError):
            return (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1  # type: ignore[union-attr]
        return 79

    def _write(self, text: str) -> None:
        if self._stream is not None:
            with suppress(OSError):  # A closed terminal or a full log is no reason to stop training.
                self._stream.write(text)
                self._stream.flush()


def _fields(status: Status) -> list[tuple[int, str]]:
    """Each with its rank in the order in which a narrow terminal drops them: the highest first."""
    epoch = f"epoch {min(status.epoch + 1, status.epochs)}/{status.epochs}" if status.epochs else ""
    fields = [
        (5, epoch or f"epoch {status.epoch + 1}"),
        (0, f"step {status.step:,}" + (f"/{status.total_steps:,}" if status.total_steps else "")),
        *((7 + index if index else 1, text) for index, text in enumerate(named_values(status.averages))),
    ]
    if status.learning_rate is not None:
        fields.append((6, f"lr {status.learning_rate:.3g}"))
    if status.samples_per_sec is not None:
        fields.append((2, f"{number(status.samples_per_sec)} samples/s"))
    if status.seconds_left is not None:
        left = status.seconds_left
        fields.append((3, f"{duration(left) if left >= 119 else f'{math.ceil(left)} s'} left"))
    if status.peak_memory_bytes:
        fields.append((4, f"peak {size(status.peak_memory_bytes)}"))
    return fields


def _bar_line(status: Status, width: int) -> str:
    fields = [(rank, printable(text).replace("\n", " ")) for rank, text in _fields(status)]
    if status.share_done is not None:
        filled = int(BAR_WIDTH * min(1.0, status.share_done))
        fields.insert(0, (0, f"[{'#' * filled:-<{BAR_WIDTH}}]"))
    while len(fields) > 1 and len("  ".join(text for _, text in fields)) > width:
        fields.remove(max(fields))
    return "  ".join(text for _, text in fields)[:width]


def _value(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")
