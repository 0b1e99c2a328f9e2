"""Checking a request for `bench`, and turning it into rows to measure. Nothing is timed until all of it holds."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from stepwatch.experiments.workers import Worker, run_jobs
from stepwatch.records.bench import PROFILES, BenchOptions
from stepwatch.records.environment import Environment, usable_cores
from stepwatch.records.errors import UsageError, require
from stepwatch.records.files import check_writable
from stepwatch.records.messages import Failure
from stepwatch.records.options import flag_name
from stepwatch.records.settings import Settings
from stepwatch.records.workloads import OPTIMIZER_OPTIONS, WorkloadName, WorkloadOptions

_PRELOADS = {
    "timm": ["timm", "timm.optim", "timm.utils", "stepwatch.workloads.timm_models"],
    "torchvision": ["torchvision"],
    "transformers": ["transformers.modeling_utils", "transformers.models.auto.modeling_auto", "stepwatch.workloads.hf"],
}
_TRAINING_ONLY = OPTIMIZER_OPTIONS | {"smoothing", "clip_grad", "clip_mode", "accumulate", "grad_checkpointing"}
_CHECK_SECONDS = 300


@dataclass(frozen=True)
class Request:
    names: Sequence[WorkloadName]
    options: BenchOptions
    workload_options: WorkloadOptions
    settings: Settings
    default_batch_size: int | None = None
    """For workloads that have none of their own; None suits the device."""
    from_list: bool = False

    @property
    def is_sweep(self) -> bool:
        """Whether timm's JSON is a list, as it is even for a wildcard or a list that holds one model."""
        is_pattern = any(re.search(r"[*?\[]|^all$", name.target, re.IGNORECASE) for name in self.names)
        return self.from_list or is_pattern or len(self.names) > 1 or len(self.options.batch_size) > 1

    def identity(self) -> dict[str, Any]:
        """What two runs must share for one to resume the other."""
        measured = (
            "bench",
            "batch_size",
            "detail",
            "with_loader",
            "budget",
            "num_warm_iter",
            "num_bench_iter",
            "nproc",
        )
        return {
            "workloads": [str(name) for name in self.names],
            **{name: getattr(self.options, name) for name in measured},
            "default_batch_size": self.default_batch_size,
            **{name: getattr(self.workload_options, name) for name in sorted(self.workload_options.given())},
            **self.settings.changes(),
        }


@dataclass(frozen=True)
class Row:
    name: WorkloadName
    label: str
    digest: str | None
    mode: str
    batch_size: int | None
    failure: Failure | None = None
    """If the user's file could not even be imported."""


@dataclass
class Plan:
    rows: list[Row]
    environment: Environment
    warnings: list[str]


def check_request(request: Request) -> Request:
    """All that can be checked without torch. Returns the request as it will run."""
    options = request.options
    request.workload_options.check_apply_to(request.names)
    if options.bench in PROFILES:
        if options.nproc > 1 or options.with_loader:
            raise UsageError("A profile times nothing, so --nproc and --with-loader do not apply. Leave them out.")
        if options.bench != "profile":
            require(options.bench.removeprefix("profile_"), f"--bench {options.bench}")
    if options.with_loader and all(name.kind != "user" for name in request.names):
        raise UsageError("--with-loader needs your own Workload, as in work.py:make. These models have no loader.")
    for flag, path in (("--json", options.json), ("--results-file", options.results_file)):
        if path is not None:
            check_writable(path, flag)
    if options.out is not None:
        check_writable(options.out / "run.json", "--out")
    if options.nproc > 1 and request.settings.threads is None:
        # Also for the one rank that the others are held against, so that only the number of ranks differs.
        settings = request.settings.replace(threads=max(1, usable_cores() // options.nproc))
        return dataclasses.replace(request, settings=settings)
    return request


def modules_to_preload(names: Sequence[WorkloadName]) -> list[str]:
    """Libraries that take seconds to import. The user's own modules are imported afresh in every trial."""
    libraries = {"transformers" if name.kind == "hf" else name.kind for name in names}
    for name in names:
        imports = re.findall(rb"^(?:from|import) (\w+)", _source(name) or b"", re.MULTILINE)
        libraries |= {library.decode() for library in imports}
    jobs = ["stepwatch.worker.checks", "stepwatch.worker.trial", "stepwatch.worker.profile"]
    return jobs + [module for library, modules in _PRELOADS.items() if library in libraries for module in modules]


def make_plan(request: Request, worker: Worker) -> Plan:
    options = request.options

    def check(function: str, argument: object, timeout: float) -> Any:
        outcome = run_jobs([(worker, argument)], f"checks:{function}", timeout=timeout)
        if isinstance(outcome, Failure) and outcome.kind == "usage":
            raise UsageError(outcome.message)
        return outcome if isinstance(outcome, Failure) else outcome[0]

    machine = check("check_machine", (request.settings, request.workload_options, options.nproc), _CHECK_SECONDS)
    if isinstance(machine, Failure):
        raise UsageError(f"torch does not work in this environment. {machine.message}\n{machine.traceback or ''}")
    environment = msgspec.convert(machine["environment"], Environment)

    # Checking the user's function runs their module, which must cost no row but its own.
    groups: list[list[WorkloadName]] = []
    for name in request.names:
        if groups and "user" not in (name.kind, groups[-1][0].kind):
            groups[-1].append(name)
        else:
            groups.append([name])
    found: dict[WorkloadName, int | Failure | None] = {}
    for group in groups:
        timeout = options.timeout if group[0].kind == "user" else max(options.timeout, _CHECK_SECONDS)
        answer = check("expand_names", (group, request.workload_options, environment.device != "cpu"), timeout)
        if isinstance(answer, Failure):
            found |= dict.fromkeys(group, answer)
        else:
            found |= msgspec.convert(answer, list[tuple[WorkloadName, int | None]])
    return Plan(_rows(request, found), environment, machine["warnings"] + _idle_options(request))


def _rows(request: Request, found: dict[WorkloadName, int | Failure | None]) -> list[Row]:
    rows, options, seen = [], request.options, Counter[str]()
    for name, default in found.items():
        seen[str(name)] += 1  # Two functions given as objects may share a name.
        label = str(name) if seen[str(name)] == 1 else f"{name} ({seen[str(name)]})"
        source = name.pickled or _source(name)
        digest = None if source is None else hashlib.sha256(source).hexdigest()[:16]
        failure = default if isinstance(default, Failure) else None
        sizes: Sequence[int | None]
        if default is None and options.batch_size:
            raise UsageError(f"-b cannot reach {name}. Give that function a batch_size argument, or leave -b out.")
        if default is None or isinstance(default, Failure):
            sizes = [None]
        elif options.bench in PROFILES:
            sizes = [1]
        else:
            sizes = options.batch_size or [default if name.kind == "user" else request.default_batch_size or default]
        rows += [Row(name, label, digest, mode, size, failure) for size in sizes for mode in options.modes]
    return rows


def _idle_options(request: Request) -> list[str]:
    """Said, not refused: timm's command lines carry the same flags for every mode."""
    options, settings = request.options, request.settings
    given = request.workload_options.given() | settings.changes().keys()
    idle = set() if "train" in options.modes else given & _TRAINING_ONLY
    if options.bench in PROFILES:
        idle |= given & {"precision", "torchcompile", "torchcompile_mode", "aot_autograd", "fuser", "threads"}
        idle |= {name for name in ("batch_size", "budget") if getattr(options, name)}
    warnings = [f"{flag_name(name)} has no effect on --bench {options.bench}." for name in sorted(idle)]
    if "clip_mode" in given - idle and settings.clip_grad is None:
        warnings.append("--clip-mode has no effect without --clip-grad.")
    if options.results_format != "csv" and options.results_file is None:
        warnings.append("--results-format has no effect without --results-file.")
    return warnings


def _source(name: WorkloadName) -> bytes | None:
    home = name.target.rpartition(":")[0]
    if name.kind == "user" and name.pickled is None:
        with suppress(OSError):
            return (
                Path(home if home.lower().endswith(".py") else f"{home.replace('.', '/')}.py").expanduser().read_bytes()
            )
    return None
