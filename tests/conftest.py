import compileall
import gc
import os
import random
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

# Test processes run side by side, and OpenMP's threads spin when they have to share cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from commands import run_main
from cuda_stand_in import Machine, why_unavailable

from stepwatch.experiments import interleave, profile
from stepwatch.experiments.bench import api as bench
from stepwatch.experiments.compare import api as compare
from stepwatch.experiments.pool import WorkerPool
from stepwatch.experiments.preflight import modules_to_preload
from stepwatch.experiments.tune import api as tune
from stepwatch.frames import PACKAGE_FOLDER
from stepwatch.records.workloads import WorkloadName


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each of hundreds of processes would compile the package again."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(PACKAGE_FOLDER, quiet=2)
        if session.config.option.markexpr != "gpu":  # Its figures are to be those of an untouched Python.
            os.environ["PYTHONPATH"] = with_preloads()


def pytest_collection_finish():
    gc.freeze()  # The libraries are imported by now, and every full collection would walk their million objects.


def with_preloads():
    paths = filter(None, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), Path(__file__).with_name("preloads")])
    return os.pathsep.join(dict.fromkeys(map(str, paths)))


def worker_pool(count, preload, **variables):
    return WorkerPool(count, [*preload, "brief_peak"], variables | {"PYTHONPATH": with_preloads()})


@pytest.fixture(autouse=True)
def seeded_turns(monkeypatch):
    """With another order of turns each time, a test of noise would raise a false alarm as often as `compare` may."""
    monkeypatch.setattr(interleave, "random", SimpleNamespace(Random=lambda: random.Random(0)))


@pytest.fixture(scope="session")
def shared_workers():
    names = [WorkloadName("timm", "any"), WorkloadName("torchvision", "any")]
    with worker_pool(2, modules_to_preload(names)) as workers:
        yield workers


@pytest.fixture(scope="session")
def many_workers():
    preload = [*modules_to_preload([]), "stepwatch.worker.script_runner", "torch._dynamo"]
    with worker_pool(52, preload, PYTHONHASHSEED="0") as workers:
        yield workers


@pytest.fixture
def in_project(tmp_path, monkeypatch, shared_workers, many_workers):
    """An empty working directory, with experiments spared the seconds that importing torch takes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "WorkerPool", lambda *_: nullcontext(shared_workers))
    for experiment in (compare, tune, profile):  # Each arm needs an interpreter of its own.
        monkeypatch.setattr(experiment, "WorkerPool", lambda *_: nullcontext(many_workers))
    monkeypatch.setattr(interleave, "_INTERPRETER_LIFE_SECONDS", 1e9)
    return tmp_path


@pytest.fixture(scope="session")
def cuda_stand_in():
    """Makes a `Machine` with the given `Card`s, or with one H100."""
    if reason := why_unavailable():
        pytest.skip(reason)
    return lambda *cards, **options: Machine(cards, **options)


@pytest.fixture
def stepwatch_command(in_project, capsys):
    return lambda *arguments: run_main(capsys, *arguments)
