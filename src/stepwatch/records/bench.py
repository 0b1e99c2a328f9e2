"""What `bench` is asked, and what it answers."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from stepwatch.records.environment import Environment
from stepwatch.records.errors import UsageError, choose
from stepwatch.records.flops import FlopCount
from stepwatch.records.messages import FailureKind
from stepwatch.records.options import check_number, choose_mode, flag_name, normalise, option

PROFILES = ("profile", "profile_fvcore", "profile_deepspeed")
_MAX_STEPS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    bench: str = option("both", "inference, train, both (the default), profile, profile_fvcore or profile_deepspeed.")
    batch_size: tuple[int, ...] = option((), "One or more sizes. By default, one that suits the device.", alias="-b")
    detail: bool = option(False, "Always time forward, backward and optimizer; in a profile, list the modules.")
    with_loader: bool = option(False, "Also time your Workload on its real loader, to show the gap.")
    repeats: int = option(3, "Fresh processes behind each figure and its interval; 3 by default.")
    budget: float | None = option(None, "Seconds of timed steps for each result, over all repeats; 3 by default.")
    num_warm_iter: int | None = option(None, "Untimed steps. By default, until the step time is steady.")
    num_bench_iter: int | None = option(None, "Timed steps in each repeat, instead of --budget.")
    nproc: int = option(1, "Local ranks, each with a batch of its own; also reports scaling efficiency.")
    no_retry: bool = option(False, "Do not try smaller batches after running out of memory.")
    memory_limit: str | None = option(None, "Such as 8GiB. By default, 80% of the host memory that is free.")
    timeout: float = option(900.0, "Seconds without progress after which a trial is ended; 900 by default.")
    out: Path | None = option(None, "The run folder. By default, a new one under .stepwatch.")
    resume: bool = option(False, "Do only what is missing from --out, or from the latest run of this command.")
    json: Path | None = option(None, "Write the summary here too.")
    results_file: Path | None = option(None, "Write rows in timm's layout here.")
    results_format: str = option("csv", "csv (the default) or json, for --results-file.")

    def __post_init__(self) -> None:
        sizes: Any = self.batch_size
        sizes = tuple(sizes) if isinstance(sizes, list | tuple | range) else () if sizes is None else (sizes,)
        for size in sizes:
            check_number("--batch-size", size, whole=True, low=1, high=2**31)
        normalise(
            self,
            bench=choose_mode(self.bench, ("inference", "train", "both", *PROFILES)),
            batch_size=tuple(dict.fromkeys(sizes)),
            results_format=choose("--results-format", self.results_format, ("csv", "json")),
        )
        for name, high in (("repeats", 1000), ("nproc", 256), ("num_bench_iter", _MAX_STEPS)):
            check_number(flag_name(name), getattr(self, name), whole=True, low=1, high=high)
        check_number("--num-warm-iter", self.num_warm_iter, whole=True, high=_MAX_STEPS)
        check_number("--budget", self.budget, above=True)
        check_number("--timeout", self.timeout, above=True)
        parse_bytes(self.memory_limit)
        if self.budget is not None and self.num_bench_iter is not None:
            raise UsageError("--budget and --num-bench-iter both say how long to time. Choose one.")

    @property
    def modes(self) -> tuple[str, ...]:
        return ("inference", "train") if self.bench == "both" else (self.bench,)


def parse_bytes(text: str | int | None) -> int | None:
    """`8GiB` and `8G` are powers of 1024, `8GB` of 1000, and a bare number is bytes."""
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?b|i)?|b)?", str(text).strip().lower())
    amount = 0.0
    if found:
        amount = float(found[1]) * (1000 if found[3] == "b" else 1024) ** (" kmgt".index(found[2] or " "))
    if amount < 10**6:
        raise UsageError(f"--memory-limit needs a size of at least 1MB with its unit, such as 8GiB, not {text!r}.")
    return int(amount)


class BenchResult(msgspec.Struct, kw_only=True):
    """One workload, mode and batch size. What is unknown is None."""

    workload: str
    mode: str
    error: str | None = None
    error_kind: FailureKind | None = None
    traceback: str | None = None

    batch_size_asked: int | None = None
    batch_size: int | None = None
    samples_per_step: float | None = None
    ranks: int = 1
    input_size: list[int] | None = None
    seq_len: int | None = None

    samples_per_sec: float | None = None
    samples_per_sec_low: float | None = None
    samples_per_sec_high: float | None = None
    tokens_per_sec: float | None = None
    token_slots_per_sec: float | None = None
    loader_samples_per_sec: float | None = None
    loader_samples_per_sec_low: float | None = None
    loader_samples_per_sec_high: float | None = None
    single_rank_samples_per_sec: float | None = None
    scaling_efficiency: float | None = None

    step_time_ms: float | None = None
    step_time_median_ms: float | None = None
    step_time_p95_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    first_step_sec: float | None = None
    compile_sec: float | None = None
    peak_memory_bytes: int | None = None
    baseline_memory_bytes: int | None = None

    repeats: int = 0
    steps: int | None = None
    warmup_steps: int | None = None
    skipped_steps: int | None = None
    steady: bool | None = None

    model_class: str | None = None
    optimizer: str | None = None
    device: str | None = None
    threads: int | None = None
    tf32: dict[str, bool] | None = None
    parameters: int | None = None
    gmacs: float | None = None
    macts: float | None = None
    flops_per_step: float | None = None
    flops_per_sec: float | None = None
    peak_flops_per_sec: float | None = None
    peak_source: str | None = None
    utilisation: float | None = None
    profile: FlopCount | None = None
    notes: list[str] = []


class Summary(msgspec.Struct, kw_only=True):
    """summary.json"""

    format_version: int
    command: str = "bench"
    environment: Environment
    settings: dict[str, Any]
    options: dict[str, Any]
    complete: bool
    """False while the run goes on, and after it was interrupted."""
    folder: str
    results: list[BenchResult]
