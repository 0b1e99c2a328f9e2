"""An interpreter that has imported torch, and gives each job a fresh process.

On Linux it forks one, which is nearly free. Elsewhere it runs a single job itself and exits.
"""

import ctypes
import faulthandler
import gc
import os
import pickle
import random
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from stepwatch.monitor.launch import boot_variables
from stepwatch.records.messages import HIDE, Job
from stepwatch.sandbox.trial import enter
from stepwatch.worker.channel import Channel
from stepwatch.worker.failures import describe_failure

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_PR_SET_CHILD_SUBREAPER = 36


def main(arguments: list[str]) -> None:
    manager, start_method, *modules = arguments
    channel = Channel.on_standard_streams()
    faulthandler.enable()
    _preload(modules)
    forks = start_method == "fork" and _is_safe_to_fork()
    if forks:  # A launcher starts its ranks in sessions of their own, and they must be found after it has died.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with suppress(BrokenPipeError):
        channel.send("ready", forks)
        while message := channel.receive():
            job = msgspec.convert(message.body, Job)
            if not forks:
                exit_with(int(manager))
                _run(job, channel)
            child = os.fork()
            if child == 0:
                os.setpgid(0, 0)
                shuffle_heap()
                _run(job, channel)
            channel.send("exit", _wait_for(child, channel))
    os._exit(0)  # Tearing torch down takes a second, and there is nothing to save.


def _preload(modules: list[str]) -> None:
    # Some libraries ask whether CUDA is there when imported. Asked this way, it can still be used after a fork.
    ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    gc.disable()  # Importing makes a million objects and almost no garbage.
    hidden = {module.removeprefix(HIDE) for module in modules if module.startswith(HIDE)} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    for module in modules:
        with suppress(Exception):  # The job imports it again, and reports the error.
            import_module(module)
    for module in hidden:
        del sys.modules[module]
    if ours:
        del os.environ[_NVML_CHECK]
    gc.freeze()  # Or a child's first full collection would copy every page, in the middle of a step.
    gc.enable()


def _is_safe_to_fork() -> bool:
    torch = sys.modules.get("torch")
    return torch is None or not (torch.cuda.is_initialized() or torch.xpu.is_initialized() or _has_started_cuda())


def _has_started_cuda() -> bool:
    """Counting devices starts the driver, which torch does not record, and a fork can then use no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0  # It fails until then, and starts nothing.


def _run(job: Job, server: Channel) -> NoReturn:
    try:
        with suppress(OSError):  # If the machine runs out of memory, let the kernel pick this process.
            Path("/proc/self/oom_score_adj").write_text("1000")
        if hasattr(faulthandler, "register"):  # How the manager asks where a hung job is.
            faulthandler.register(signal.SIGUSR1, all_threads=False)
        server.send("started", os.getpid())
        channel = Channel.connect(job.address, job.rank, job.ranks)
        try:
            os.chdir(job.directory)
            if job.sandbox is not None:
                enter(job.sandbox)
                os.environ.update(boot_variables())  # So that the Python processes that it starts join the sandbox.
            module, _, name = job.function.partition(":")
            function = getattr(import_module(f"stepwatch.worker.{module}"), name)
            sys.path[:0] = [entry for entry in job.search_path if entry not in sys.path]
            sys.argv[:] = ["stepwatch"]  # The user's module may parse it.
            result = function(pickle.loads(job.argument), channel)
            channel.send_last("answer", result)
        except BaseException as error:
            channel.send_last("failure", describe_failure(error))
    finally:
        if sys.platform != "linux":
            kill_descendants()
        os._exit(0)


def _wait_for(child: int, channel: Channel) -> int:
    """The child's exit status. Whatever it started dies with it, and all of it dies if the manager does."""
    hang_up = select.poll()
    hang_up.register(channel.incoming, 0)
    with ExitStack() as stack:
        with suppress(OSError, AttributeError):  # It ends a poll as the child ends. Older kernels have none.
            stack.callback(os.close, exit_notice := os.pidfd_open(child))
            hang_up.register(exit_notice, select.POLLIN)
        while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
            if channel.incoming.fileno() in dict(hang_up.poll(25)):
                kill_descendants()
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                kill_descendants()
    return os.waitstatus_to_exitcode(ended[1])


def shuffle_heap() -> None:
    """Give a forked process a heap of its own.

    Whether glibc hands memory back after each step hangs on where a few small blocks lie, and can change a step's time
    by a tenth. Forks of one interpreter would all have the same luck, and their agreement would pass for precision.
    """
    libc, chance = ctypes.CDLL(None), random.Random()
    libc.malloc.restype = ctypes.c_void_p
    sizes = (round(2 ** chance.uniform(4, 16)) for _ in range(chance.randrange(2000)))
    blocks = [libc.malloc(size) for size in sizes]
    for block in chance.sample(blocks, chance.randint(0, len(blocks))):
        libc.free(ctypes.c_void_p(block))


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
