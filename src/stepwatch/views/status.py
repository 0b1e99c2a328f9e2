"""Progress on stderr: one changing line on a terminal, plain lines now and then in a log."""

import shutil
import sys
import time
from typing import Self

from stepwatch.views.text import printable

SCRIPT_NOTICE = (
    "The script will be started several times, and stopped after a few steps each time. Checkpoints that it saves go "
    "to a temporary folder, and W&B is off. Other side effects, such as logs and uploads, are not contained."
)
_LOG_EVERY_SECONDS = 10


class StatusLine:
    def __init__(self) -> None:
        self._stream = sys.stderr
        self._is_terminal = self._stream.isatty()
        self._shown = 0
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._overwrite("")

    def show(self, line: str) -> None:
        """What is going on now."""
        if self._is_terminal:
            self._overwrite(line)
        elif time.monotonic() - self._last_line >= _LOG_EVERY_SECONDS:
            self.say(line)

    def say(self, text: str) -> None:
        """A line that stays."""
        self._overwrite("")
        self._last_line = time.monotonic()
        print(printable(text), file=self._stream, flush=True)

    def _overwrite(self, line: str) -> None:
        if line or self._shown:
            line = printable(line)[: shutil.get_terminal_size().columns - 1]
            self._stream.write(f"\r{line.ljust(self._shown)}\r{line}")
            self._stream.flush()
            self._shown = len(line)
