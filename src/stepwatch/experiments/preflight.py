"""What every experiment checks before it times anything: its options, and then, in a worker, the machine and names."""

import pkgutil
import re
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from stepwatch.experiments.jobs import JobFailed, run_job
from stepwatch.experiments.pool import Worker
from stepwatch.records.environment import Environment, usable_cores
from stepwatch.records.errors import UsageError
from stepwatch.records.messages import HIDE, Failure
from stepwatch.records.options import flag_name
from stepwatch.records.settings import LOADER_SETTINGS, TRAINING_ONLY_SETTINGS, Settings
from stepwatch.records.workloads import LIBRARIES, OPTIMIZER_OPTIONS, WorkloadName, WorkloadOptions

TRAINING_ONLY = OPTIMIZER_OPTIONS | {"smoothing", *TRAINING_ONLY_SETTINGS}
_JOBS = ["stepwatch.worker.preflight", "stepwatch.worker.run_workload", "stepwatch.worker.flops"]
_PRELOADS = {
    "timm": ["timm", "timm.optim", "timm.utils", "stepwatch.workloads.timm_models"],
    "torchvision": ["torchvision"],
    "transformers": ["transformers.modeling_utils", "transformers.models.auto.modeling_auto", "stepwatch.workloads.hf"],
}
_CHECK_SECONDS = 300


def modules_to_preload(names: Sequence[WorkloadName], but: frozenset[str] = frozenset()) -> list[str]:
    """Libraries that take seconds to import. The user's own modules are imported afresh in every trial."""
    sources = [source_of(name) or f"import {LIBRARIES.get(name.kind, 'torch')}".encode() for name in names]
    # timm imports wandb, if it is there, for its training script alone. That takes half a second.
    hidden = [] if any(name.kind == "user" for name in names) else [f"{HIDE}wandb"]
    return hidden + _JOBS + libraries_to_preload(b"\n".join(sources), filter(None, map(file_of, names)), but)


def libraries_to_preload(source: bytes, files: Iterable[Path], but: frozenset[str]) -> list[str]:
    """The slow libraries that `source` imports, unless a copy lies beside one of its `files`, as in timm's checkout."""
    own = {module.name for module in pkgutil.iter_modules([str(file.resolve().parent) for file in files])}
    imported = {name.decode() for name in re.findall(rb"^(?:from|import) (\w+)", source, re.MULTILINE)} - but - own
    return [module for library, modules in _PRELOADS.items() if library in imported for module in modules]


def sharing_cores(settings: Settings, ranks: int) -> Settings:
    """The settings with the cores divided among the ranks, which would otherwise spin against each other."""
    if ranks > 1 and settings.threads is None:
        return settings.replace(threads=max(1, usable_cores() // ranks))
    return settings


def check_has_loader(names: Sequence[WorkloadName]) -> None:
    if all(name.kind != "user" for name in names):
        raise UsageError("--with-loader needs your own Workload, as in work.py:make. These models have no loader.")


def idle_options(given: Set[str], *, trains: bool, loads: bool) -> list[str]:
    """A warning for each option without effect. Not a refusal: timm's commands and settings files serve every mode."""
    reasons = {} if trains else dict.fromkeys(TRAINING_ONLY, "on --bench inference")
    if trains and "clip_grad" not in given:
        reasons["clip_mode"] = "without --clip-grad"
    if not loads:
        reasons |= dict.fromkeys(LOADER_SETTINGS, "without --with-loader")
    return [f"{flag_name(name)} has no effect {reasons[name]}." for name in sorted(given) if name in reasons]


def check_machine(
    worker: Worker, settings: Settings, options: WorkloadOptions, ranks: int
) -> tuple[Environment, list[str]]:
    """The environment, and any warnings."""
    machine = _check(worker, "check_machine", (settings, options, ranks), _CHECK_SECONDS)
    if isinstance(machine, Failure):
        raise UsageError(f"torch does not work in this environment. {machine.message}\n{machine.traceback or ''}")
    return msgspec.convert(machine["environment"], Environment), machine["warnings"]


def expand_names(
    worker: Worker, names: Sequence[WorkloadName], options: WorkloadOptions, environment: Environment, timeout: float
) -> dict[WorkloadName, int | Failure | None]:
    """Each workload that the names stand for, with its default batch size, or with why it cannot be imported."""
    # Checking the user's function runs their module, which must cost no workload but its own.
    groups: list[list[WorkloadName]] = []
    for name in names:
        if groups and "user" not in (name.kind, groups[-1][0].kind):
            groups[-1].append(name)
        else:
            groups.append([name])
    found: dict[WorkloadName, int | Failure | None] = {}
    for group in groups:
        limit = timeout if group[0].kind == "user" else max(timeout, _CHECK_SECONDS)
        answer = _check(worker, "expand_names", (group, options, environment.device != "cpu"), limit)
        if isinstance(answer, Failure):
            found |= dict.fromkeys(group, answer)
        else:
            found |= msgspec.convert(answer, list[tuple[WorkloadName, int | None]])
    return found


def file_of(name: WorkloadName) -> Path | None:
    """The user's file, where the name gives it away."""
    if name.kind != "user" or name.pickled is not None:
        return None
    home = name.target.rpartition(":")[0]
    path = Path(home if home.lower().endswith(".py") else f"{home.replace('.', '/')}.py").expanduser()
    return path if path.is_file() else None


def source_of(name: WorkloadName) -> bytes | None:
    with suppress(OSError):
        if path := file_of(name):
            return path.read_bytes()
    return None


def _check(worker: Worker, function: str, argument: object, timeout: float) -> Any:
    try:
        return run_job(worker, f"preflight:{function}", argument, timeout=timeout)
    except JobFailed as failed:
        if failed.failure.kind == "usage":
            raise UsageError(failed.failure.message) from None
        return failed.failure
