"""What `fit` says on stderr while it trains: a bar on a terminal, plain lines in a log."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from rich.cells import cell_len

from stepwatch.views.numbers import duration, number, size
from stepwatch.views.text import printable

BAR_WIDTH = 12
TERMINAL_SECONDS = 0.25
LOG_SECONDS = 10.0
_CLEAR_LINE, _CLEAR_BELOW, _UP = "\x1b[K", "\x1b[J", "\x1b[A"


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
        self.is_terminal = self._stream is not None and self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self._shown: list[str] = []

    def show(self, status: Status) -> None:
        if self.is_terminal:
            self._draw(_bar_lines(status, self._width()))
        else:
            self.say("  ".join(text for part in _fields(status) for text in part))

    def say(self, text: str) -> None:
        """A line that stays, above the bar."""
        bar = self._shown
        self.hide()
        self._write(printable(text) + "\n")
        self._draw(bar)

    def hide(self) -> None:
        """Until it is next shown, so that others can print."""
        self._draw([])

    def _draw(self, lines: list[str]) -> None:
        """The cursor is left where the bar begins, so that a redraw never erases what someone else has printed."""
        if lines or self._shown:
            self._write("\r" + f"{_CLEAR_LINE}\n".join(lines) + _CLEAR_BELOW + _UP * (len(lines) - 1) + "\r")
            self._shown = lines

    def _width(self) -> int:
        with suppress(OSError, ValueError, AttributeError):
            return (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1  # type: ignore[union-attr]
        return 79

    def _write(self, text: str) -> None:
        if self._stream is not None:
            with suppress(OSError):  # A closed terminal or a full log is no reason to stop training.
                self._stream.write(text)
                self._stream.flush()


def _fields(status: Status) -> tuple[list[str], list[str], list[str]]:
    """The place in the run, the figures of the training, and those of the pace."""
    epoch = f"{min(status.epoch + 1, status.epochs)}/{status.epochs}" if status.epochs else status.epoch + 1
    place = [f"epoch {epoch}", f"step {status.step:,}" + (f"/{status.total_steps:,}" if status.total_steps else "")]
    training, pace = named_values(status.averages), []
    if status.learning_rate is not None:
        training.insert(1, f"lr {status.learning_rate:.3g}")
    if (left := status.seconds_left) is not None:
        place.append(f"{duration(left) if left >= 119 else f'{math.ceil(left)} s'} left")
    if status.samples_per_sec is not None:
        pace.append(f"{number(status.samples_per_sec)} samples/s")
    if status.peak_memory_bytes:
        pace.append(f"peak {size(status.peak_memory_bytes)}")
    return place, training, pace


def _bar_lines(status: Status, width: int) -> list[str]:
    """Two lines, neither of which wraps: what does not fit on the first moves to the second, or is left out."""
    place, training, pace = _fields(status)
    if status.share_done is not None:
        place.insert(0, f"[{'#' * int(BAR_WIDTH * min(1.0, status.share_done)):-<{BAR_WIDTH}}]")
    first = _fitting(place + pace, width)
    second = _fitting([*training[:2], *(place + pace)[len(first) :], *training[2:]], width)
    return ["  ".join(first)[:width], "  ".join(second)[:width]]


def _fitting(fields: list[str], width: int) -> list[str]:
    fields = [printable(field).replace("\n", " ").replace("\t", " ") for field in fields]
    while len(fields) > 1 and cell_len("  ".join(fields)) > width:
        fields.pop()
    return fields


def _value(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")
