"""Measuring the rows of a plan, one trial at a time. What to do next is a function of the trials on disk."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from stepwatch.analysis.bench import repeats_of, result_of, with_utilisation
from stepwatch.experiments.bench.plan import BenchRequest, Plan, Row
from stepwatch.experiments.jobs import JobFailed, run_job
from stepwatch.experiments.memory import over_limit
from stepwatch.experiments.pacing import single_turn
from stepwatch.experiments.pool import WorkerPool
from stepwatch.experiments.running_arm import ArmFailed, Launcher
from stepwatch.records.bench import PROFILES, BenchResult
from stepwatch.records.errors import UsageError
from stepwatch.records.flops import Peak
from stepwatch.records.messages import Failure
from stepwatch.records.options import parse_bytes
from stepwatch.records.run import Run, as_stored
from stepwatch.records.secrets import scrubbed
from stepwatch.records.trials import TRIALS, ArmSpec, Measurement, Schedule, Trial
from stepwatch.views.progress import SweepProgress

DEFAULT_BUDGET_SECONDS = 3.0
OUTPUT_LOG = "output.log"
_MOST_PEAK_READINGS = 3

_Key = tuple[str, str | None, str, int | None, int]


class Sweep:
    def __init__(self, request: BenchRequest, plan: Plan, run: Run, pool: WorkerPool, progress: SweepProgress) -> None:
        self._request, self._plan, self._run, self._pool, self._progress = request, plan, run, pool, progress
        self._options = request.options
        self._repeats = 1 if self._options.bench in PROFILES else self._options.repeats
        self._on_host = plan.environment.device == "cpu"
        self._is_one_workload = len({row.label for row in plan.rows}) == 1
        self._trials: dict[_Key, list[Trial]] = defaultdict(list)
        self.libraries: dict[str, str] = {}
        self._peaks: list[Peak] = []
        self._results: dict[Row, BenchResult] = {}
        for trial in run.read(TRIALS, Trial):
            self._check_environment(trial)
            self._remember(trial)
        for row in plan.rows:
            self._update_result(row)

    def results(self) -> list[BenchResult]:
        finished = [row for row in self._plan.rows if row in self._results]
        return [with_utilisation(self._results[row], self._peak_for(row)) for row in finished]

    def _peak_for(self, row: Row) -> Peak | None:
        """The peak FLOP/s for a row. The host has one; an accelerator's depends on how much runs as TF32."""
        own = [each.peak for trial in self._trials_of(row, 1) for each in trial.measurements if each.peak]
        return max(self._peaks if self._on_host else own, key=lambda peak: peak.flops_per_sec, default=None)

    def _knows_host_peak(self) -> bool:
        """A busy moment can only lower a reading, so the best of several counts. Two that agree are enough."""
        rates = sorted(peak.flops_per_sec for peak in self._peaks)
        return len(rates) >= _MOST_PEAK_READINGS or (len(rates) > 1 and rates[0] > 0.95 * rates[-1])

    def complete(self, save: Callable[[], object]) -> None:
        for number, row in enumerate(self._plan.rows):
            self._progress.start_row(number, f"{row.label} {row.mode}")
            worked = False
            while attempt := self._next_attempt(row):
                trial = self._try(row, *attempt)
                self._run.append(TRIALS, as_stored(trial))
                self._remember(trial)
                self._update_result(row)
                save()
                worked = True
            self._progress.finish_row(self._results[row], resumed=not worked)

    def _trials_of(self, row: Row, ranks: int | None = None) -> list[Trial]:
        return self._trials[row.label, row.digest, row.mode, row.batch_size, ranks or self._options.nproc]

    def _next_attempt(self, row: Row) -> tuple[int | None, int, int] | None:
        """The batch size, ranks and repeat to run, or None when the row is finished."""
        trials, ranks = self._trials_of(row), self._options.nproc
        if not trials:
            return row.batch_size, ranks, 0
        last = trials[-1]
        if last.failure is not None:
            smaller = self._backed_off(last)
            return None if smaller is None else (smaller, ranks, 0)
        done = len(repeats_of(trials))
        if ranks > 1:  # In turn with one rank alone, so that a drifting machine touches both alike.
            single = self._single_rank(row)
            if len(single) < done and not any(trial.failure for trial in single):
                return last.batch_size, 1, len(single)
        return (last.batch_size, ranks, done) if done < self._repeats else None

    def _backed_off(self, trial: Trial) -> int | None:
        if trial.failure is None or trial.failure.kind != "out_of_memory" or self._options.no_retry:
            return None
        return None if trial.batch_size is None else next_smaller(trial.batch_size)

    def _single_rank(self, row: Row) -> list[Trial]:
        size = self._trials_of(row)[-1].batch_size
        return [trial for trial in self._trials_of(row, 1) if trial.batch_size == size and self._options.nproc > 1]

    def _try(self, row: Row, batch_size: int | None, ranks: int, repeat: int) -> Trial:
        started = time.perf_counter()
        self._progress.start_trial(batch_size, ranks, repeat, self._repeats)
        outcome = self._reason_not_to_run(row) or self._measure(row, batch_size, ranks, repeat)
        trial = Trial(
            workload=row.label,
            source_digest=row.digest,
            mode=row.mode,
            batch_size_asked=row.batch_size,
            batch_size=batch_size,
            ranks=ranks,
            wall_seconds=time.perf_counter() - started,
            measurements=[] if isinstance(outcome, Failure) else outcome,
            failure=outcome if isinstance(outcome, Failure) else None,
        )
        if ranks == self._options.nproc and (smaller := self._backed_off(trial)):
            self._progress.say(f"{row.label} {row.mode}: out of memory at batch {batch_size}; trying {smaller}.")
        return trial

    def _reason_not_to_run(self, row: Row) -> Failure | None:
        inference = self._results.get(dataclasses.replace(row, mode="inference")) if row.mode == "train" else None
        if inference is not None and inference.error is not None:
            return Failure("skipped", "Inference failed. --bench train runs training alone.")
        return row.failure

    def _measure(self, row: Row, batch_size: int | None, ranks: int, repeat: int) -> list[Measurement] | Failure:
        options = self._options
        seconds = (options.budget or DEFAULT_BUDGET_SECONDS) / options.repeats
        spec = ArmSpec(
            label=row.label,
            name=row.name,
            options=self._request.workload_options,
            settings=self._request.settings,
            mode=row.mode,
            batch_size=batch_size,
            schedule=Schedule(warmup_steps=options.num_warm_iter, steps=options.num_bench_iter, seconds=seconds),
            repeat=repeat,
            strict=self._is_one_workload,
            device_memory_limit=None if self._on_host else parse_bytes(options.memory_limit),
            ranks=ranks,
            times_loader_too=options.with_loader,
            counts_flops=ranks == 1,
            reads_gpu=True,
            find_peak=not self._knows_host_peak() if self._on_host else repeat == 0,
        )
        limit = parse_bytes(options.memory_limit) if self._on_host else None
        outcome = self._count(spec, limit) if row.mode in PROFILES else self._time(spec, limit)
        for rank, worker in enumerate(self._pool.seat(repeat, ranks)):
            self._keep_output(f"{row.label} {row.mode}, batch {batch_size}, rank {rank}", worker.take_output())
        if isinstance(outcome, Failure) or limit is None:
            return outcome
        # A peak between two polls must fail as surely as one that was seen.
        return over_limit(limit) if sum(each.peak_memory_bytes or 0 for each in outcome) > limit else outcome

    def _time(self, spec: ArmSpec, memory_limit: int | None) -> list[Measurement] | Failure:
        timed: list[Measurement] = []

        def report(_: ArmSpec, progress: dict[str, Any]) -> None:
            if "measured" in progress:
                timed.append(msgspec.convert(progress.pop("measured"), Measurement))
            self._progress.update(**progress)

        with Launcher(self._pool, self._options.timeout, memory_limit) as launcher:
            launcher.report = report
            try:
                arm = launcher.start(spec, seat=spec.repeat)
                arm.run(single_turn(arm.warmed, spec.schedule, detail=self._options.detail))
                return arm.finish()
            except ArmFailed as failed:
                for measurement in timed:
                    measurement.notes.append(f"FLOPs could not be counted. {failed.failure.message}")
                return timed or failed.failure

    def _count(self, spec: ArmSpec, memory_limit: int | None) -> list[Measurement] | Failure:
        """Count FLOPs: first without weights, in a process of its own, as that leaves the user's module on `meta`."""
        self._progress.update("counting FLOPs")
        spec, timeout = dataclasses.replace(spec, unallocated=spec.mode == "profile"), self._options.timeout
        while True:
            try:
                if answer := run_job(self._pool[0], "flops:profile", spec, timeout=timeout, memory_limit=memory_limit):
                    return [msgspec.convert(answer, Measurement)]
            except JobFailed as failed:
                if not (spec.unallocated and failed.failure.kind == "crash"):
                    return failed.failure
            spec = dataclasses.replace(spec, unallocated=False)

    def _keep_output(self, title: str, output: bytes) -> None:
        if output:
            with (self._run.folder / OUTPUT_LOG).open("ab") as log:
                log.write(scrubbed(f"== {title}\n{output.decode(errors='replace')}").encode())

    def _remember(self, trial: Trial) -> None:
        key = trial.workload, trial.source_digest, trial.mode, trial.batch_size_asked, trial.ranks
        self._trials[key].append(trial)
        for measurement in trial.measurements:
            self._peaks += [measurement.peak] if measurement.peak else []
            self.libraries |= measurement.environment.libraries

    def _update_result(self, row: Row) -> None:
        trials: Sequence[Trial] = self._trials_of(row)
        if trials and self._backed_off(trials[-1]) is None:
            self._results[row] = result_of(trials, self._single_rank(row))
        else:
            self._results.pop(row, None)

    def _check_environment(self, trial: Trial) -> None:
        for measurement in trial.measurements[:1]:
            for name in ("torch", "cpu", "cpu_cores", "device_name"):
                then, now = getattr(measurement.environment, name), getattr(self._plan.environment, name)
                if then != now:
                    raise UsageError(
                        f"{self._run.folder} was measured with {name} {then}, and this is {now}: "
                        "its results cannot be mixed with new ones. Start a new run."
                    )


def next_smaller(batch_size: int) -> int | None:
    """The next lower of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, as timm's script steps down."""
    if batch_size <= 1:
        return None
    power = 1 << ((batch_size - 1).bit_length() - 1)
    half_step = power + power // 2
    return half_step if half_step < batch_size else power
