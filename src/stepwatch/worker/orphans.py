"""Leaving no process behind when a manager is killed."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil


def exit_with(manager: int, tidy: Callable[[], None] = lambda: None) -> None:
    """From now on, this process and all that it has started end when `manager` does."""

    def wait() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(manager)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        tidy()
        kill_descendants()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
