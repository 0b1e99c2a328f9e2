"""A worker's pipes to its manager."""

import os
import sys
import time

from stepwatch.records.messages import Message, decode, encode


class Channel:
    """Takes over stdin and stdout, so that what the user's code prints goes to the log and never into a message."""

    def __init__(self) -> None:
        self.incoming = os.dup(0)
        self._outgoing = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._unread = bytearray()
        self._last_progress = 0.0

    def send(self, kind: str, body: object = None) -> None:
        data = memoryview(encode(kind, body))
        while data:
            data = data[os.write(self._outgoing, data) :]

    def progress(self, stage: str, *, at_most_every: float = 0.0, **figures: float | None) -> None:
        """Also the sign of life that holds off the manager's timeout."""
        now = time.monotonic()
        if now - self._last_progress >= at_most_every:
            self._last_progress = now
            self.send("progress", {"stage": stage, **figures})

    def receive(self) -> Message | None:
        """Blocks. None once the manager has gone."""
        while True:
            while b"\n" not in self._unread:
                chunk = os.read(self.incoming, 2**20)
                if not chunk:
                    return None
                self._unread += chunk
            line, _, self._unread = self._unread.partition(b"\n")
            if message := decode(bytes(line)):
                return message
