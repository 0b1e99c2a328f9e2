"""Occasional looks at the training thread's stack, which put a source line to lost time."""

import gc
import os
import random
import re
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

SHORTEST_INTERVAL = 0.02
CALM_INTERVAL = 0.1
LONGEST_INTERVAL = 0.25

_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_COLLECTIVES = ("/torch/distributed/", "/torch/nn/parallel/distributed.py", "/torch/nn/modules/_functions.py")
_COMPILERS = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
_MODEL_WORK = ("/torch/nn/modules/module.py", "/torch/autograd/graph.py", "/torch/optim/optimizer.py")
# Without a DataLoader, only its name tells that a function makes batches.
_BATCH_MAKER = re.compile(
    r"_?(get|next|load|make|sample|fetch|read|draw|create|generate|iter|iterate)_(\w+_)?(mini)?batch(es)?"
    r"|(mini)?batches|(batch|data)_(iter|iterator|generator|stream|loader)|__getitem__|__next__"
)


class Look(NamedTuple):
    time: float
    seconds: float
    """Since the look before: the time that this one stands for."""
    location: str | None
    activity: str | None


class Sampler:
    """A thread that looks at the one which made it, and calls `between` after each look until that returns False."""

    def __init__(self, between: Callable[[], bool]) -> None:
        self.looks: deque[Look] = deque(maxlen=4096)
        self._interval = SHORTEST_INTERVAL
        self._between = between
        self._target = threading.get_ident()

    def start(self) -> None:
        threading.Thread(target=self._run, name="stepwatch", daemon=True).start()

    def pace(self, step_seconds: float, calm_seconds: float) -> None:
        """A look holds training up for about 0.1 ms, so long steps and a long, even run get fewer."""
        wanted = max(step_seconds / 3, min(calm_seconds / 50, CALM_INTERVAL))
        self._interval = min(max(wanted, SHORTEST_INTERVAL), LONGEST_INTERVAL)

    def _run(self) -> None:
        jitter = random.Random(0)  # A steady beat could fall in step with the loop. The global generator is the user's.
        previous = time.perf_counter()
        while self._between():
            time.sleep(self._interval * jitter.uniform(0.5, 1.5))
            now = time.perf_counter()
            self.looks.append(Look(now, now - previous, *_look_at(self._target)))
            previous = now


def _look_at(thread: int) -> tuple[str | None, str | None]:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # Without the GIL, another thread's frames are never safe.
        return None, None
    # Python 3.11 can collect garbage while it makes a frame object. A finalizer then lets the other thread leave that
    # frame, and reading it crashes the process.
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        return _describe(sys._current_frames().get(thread))
    finally:
        if pauses:
            gc.enable()


def user_location() -> str | None:
    """The innermost line of the user's own code that led to this call."""
    return _describe(sys._getframe())[0]


def _describe(frame: FrameType | None) -> tuple[str | None, str | None]:
    """The user's innermost line, and what torch is doing."""
    own = library = None
    in_model = makes_batches = False
    activity = "collective" if frame is not None and _kind_of(frame.f_code.co_filename) == "collective" else None
    while frame is not None:
        file = frame.f_code.co_filename
        kind = _kind_of(file)
        if kind == "user":
            own = own or f"{file}:{frame.f_lineno}"
            makes_batches = makes_batches or bool(_BATCH_MAKER.fullmatch(frame.f_code.co_name))
        elif kind == "model":
            in_model = True
        elif kind == "library":  # The whole program may be an installed package.
            library = library or f"{file}:{frame.f_lineno}"
        elif kind in ("compiling", "loading", "anomaly"):
            activity = kind
        frame = frame.f_back
    return own or library, activity or ("loading" if makes_batches and not in_model else None)


@lru_cache(maxsize=4096)
def _kind_of(file: str) -> str:
    path = file.replace(os.sep, "/")
    if path.endswith(_COMPILERS):
        return "compiling"
    if path.endswith("/torch/utils/data/dataloader.py"):
        return "loading"
    if path.endswith(_MODEL_WORK):
        return "model"
    if path.endswith("/torch/fx/traceback.py"):
        return "anomaly"
    if "-packages/" in path and any(part in path for part in _COLLECTIVES):
        return "collective"
    if file.startswith(_OWN_FOLDER) or "-packages/torch/" in path or "/torchinductor_" in path:
        return "internal"
    if "/site-packages/" in path or "/dist-packages/" in path:
        return "library"
    generated = file.startswith("<") and file not in ("<string>", "<stdin>")
    return "internal" if generated or file.startswith(_STANDARD_LIBRARY) else "user"
