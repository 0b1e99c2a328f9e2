"""How long this process's threads waited for a core. Only Linux tells."""

from contextlib import suppress
from pathlib import Path


class CoreWait:
    """Counts from when it is made."""

    def __init__(self, threads: Path = Path("/proc/self/task")) -> None:
        self._threads = threads
        self._before = self._read()

    def share(self) -> float | None:
        """Of the time that threads were ready to run, the share that they spent waiting."""
        running = waiting = 0
        for thread, (ran, waited) in self._read().items():
            ran_before, waited_before = self._before.get(thread, (0, 0))
            running, waiting = running + ran - ran_before, waiting + waited - waited_before
        return waiting / (running + waiting) if running > 0 else None

    def _read(self) -> dict[str, tuple[int, int]]:
        nanoseconds = {}
        for path in self._threads.glob("*/schedstat"):
            with suppress(OSError, ValueError):  # The thread has just ended.
                ran, waited, _ = map(int, path.read_text().split())
                nanoseconds[path.parent.name] = ran, waited
        return nanoseconds
