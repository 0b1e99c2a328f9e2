"""The result of a `bench` row, worked out from its trials."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

import msgspec

from stepwatch.analysis.gpu import Cards
from stepwatch.analysis.intervals import nearest_rank, rate_interval
from stepwatch.records.bench import BenchResult
from stepwatch.records.flops import Peak
from stepwatch.records.steplog import plus
from stepwatch.records.trials import Measurement, Timing, Trial, Window

_BUSY_SHARE = 0.1
# At each change of turn, threads wake while the last arm's still spin. On two idle cores that is up to a sixth.
_BUSY_SHARE_IN_TURNS = 0.25


def repeats_of(trials: Sequence[Trial]) -> list[Trial]:
    """The trials since the last failure: those at the batch size that ran."""
    last_failure = max((index for index, trial in enumerate(trials) if trial.failure), default=-1)
    return list(trials[last_failure + 1 :])


def result_of(trials: Sequence[Trial], single_rank: Sequence[Trial] = (), *, in_turns: bool = False) -> BenchResult:
    """The result of one row's trials, in order. For several ranks, `single_rank` is the same work done by one."""
    last = trials[-1]
    result = BenchResult(
        workload=last.workload, mode=last.mode, batch_size_asked=last.batch_size_asked, ranks=last.ranks
    )
    if last.failure is not None:
        result.error_kind, result.error, result.traceback = msgspec.structs.astuple(last.failure)
        return result
    repeats = repeats_of(trials)
    leaders = [trial.measurements[0] for trial in repeats]
    _describe(result, leaders)
    result.repeats = len(repeats)
    if last.batch_size != last.batch_size_asked:
        result.notes.append(f"Batch {last.batch_size_asked} ran out of memory, so this is batch {last.batch_size}.")
    if result.batch_size is None:
        result.batch_size = last.batch_size
    elif last.batch_size not in (None, result.batch_size):
        result.notes.append(f"batch_size was {last.batch_size}, but the first batch holds {result.batch_size} samples.")
    if leaders[0].timing is not None:
        _add_speed(result, repeats)
        _add_gpu_readings(result, repeats)
        timings = [each.timing for trial in repeats for each in trial.measurements if each.timing]
        _add_steadiness(result, timings, in_turns)
        if single_rank:
            _add_scaling(result, result_of(single_rank), leaders[0].timing.window.replicated)
        if result.flops_per_step and result.step_time_ms:
            result.flops_per_sec = result.flops_per_step / result.step_time_ms * 1000
    return result


def waited_for_cores(timings: Iterable[Timing], *, in_turns: bool) -> bool:
    share = _mean(timing.core_wait_share for timing in timings) or 0
    return share > (_BUSY_SHARE_IN_TURNS if in_turns else _BUSY_SHARE)


def with_utilisation(result: BenchResult, peak: Peak | None) -> BenchResult:
    if peak is None or result.flops_per_sec is None:
        return result
    # The peak is that of one rank's threads, or of one card.
    whole = peak.flops_per_sec * result.ranks
    changes: dict[str, Any] = {"peak_flops_per_sec": whole, "peak_source": peak.source}
    if result.flops_per_sec <= whole:
        changes["utilisation"] = result.flops_per_sec / whole
    else:  # Fast convolution algorithms do fewer operations than are counted, and a measured peak is noisy.
        changes["notes"] = [*result.notes, f"FLOP/s exceeds the {peak.source} peak, so no utilisation is given."]
    return msgspec.structs.replace(result, **changes)


def _describe(result: BenchResult, measurements: Sequence[Measurement]) -> None:
    first = measurements[0]
    for name in ("input_size", "seq_len", "model_class", "optimizer", "parameters", "profile", "tf32"):
        setattr(result, name, getattr(first, name))
    result.batch_size = first.samples_per_batch
    result.device, result.threads = first.environment.device, first.environment.threads
    result.gmacs = _mean((each.forward_flops_per_sample for each in measurements), 2e9)
    result.macts = _mean((each.activations_per_sample for each in measurements), 1e6)
    result.flops_per_step = _mean(each.flops_per_step for each in measurements)
    result.notes = list(dict.fromkeys(note for each in measurements for note in each.notes))


def _add_speed(result: BenchResult, repeats: Sequence[Trial]) -> None:
    windows = [over_ranks([each.timing.window for each in trial.measurements if each.timing]) for trial in repeats]
    seconds = sum(window.seconds for window in windows)
    steps = [step for window in windows for step in window.step_seconds]
    result.steps = len(steps)
    result.samples_per_sec, result.samples_per_sec_low, result.samples_per_sec_high = _sample_rate(windows)
    result.samples_per_step = _divided(_total(windows, "samples"), len(steps))
    result.tokens_per_sec = _divided(_total(windows, "tokens"), seconds)
    result.token_slots_per_sec = _divided(_total(windows, "token_slots"), seconds)
    result.step_time_ms = 1000 * seconds / len(steps)
    result.step_time_median_ms = 1000 * median(steps)
    result.step_time_p95_ms = 1000 * nearest_rank(steps, 0.95)
    for phase in ("forward", "backward", "optimizer"):
        spent = plus(*(window.phase_seconds.get(phase) for window in windows))
        setattr(result, f"{phase}_ms", _divided(spent, len(steps) / 1000))

    everyone = [each for trial in repeats for each in trial.measurements]
    for name in ("peak_memory_bytes", "peak_reserved_bytes", "warmup_peak_memory_bytes"):
        setattr(result, name, max(getattr(each, name) or 0 for each in everyone) or None)
    result.baseline_memory_bytes = everyone[0].baseline_memory_bytes
    # From the first repeat: later ones find the compiler's disk cache filled.
    result.compile_sec = everyone[0].compile_seconds
    if all(each.loader for each in everyone):
        loaded = [over_ranks([each.loader for each in trial.measurements if each.loader]) for trial in repeats]
        rates = [_divided(rate, result.ranks if windows[0].replicated else 1) for rate in _sample_rate(loaded)]
        result.loader_samples_per_sec, result.loader_samples_per_sec_low, result.loader_samples_per_sec_high = rates


def _add_gpu_readings(result: BenchResult, repeats: Sequence[Trial]) -> None:
    by_rank = zip(*(trial.measurements for trial in repeats), strict=True)
    cards = Cards([[each.gpu for each in of_rank if each.gpu] for of_rank in by_rank])
    for name, value in cards.fields(result.samples_per_sec).items():
        setattr(result, name, value)
    result.notes += cards.notes()


def _add_steadiness(result: BenchResult, timings: Sequence[Timing], in_turns: bool) -> None:
    result.first_step_sec = timings[0].first_step_seconds
    result.warmup_steps = timings[0].warmup_steps
    result.skipped_steps = sum(timing.skipped_steps for timing in timings) // result.ranks
    # A trend of the workload's own shows in most processes, and one way; a burst of noise widens the interval.
    slower = [timing.drift for timing in timings if timing.drift and timing.drift > 0]
    faster = [timing.drift for timing in timings if timing.drift and timing.drift < 0]
    drifts = max(slower, faster, key=len)
    is_drifting = 2 * len(drifts) > len(timings)
    is_settled = 2 * sum(timing.settled for timing in timings) > len(timings)
    result.steady = is_settled and not is_drifting
    if is_drifting:
        change = median(drifts)
        result.notes.append(
            f"Not steady: the step time {'rose' if change > 0 else 'fell'} {abs(change):.0%} while timed."
        )
    elif not is_settled:
        result.notes.append("Not steady: steps were still getting faster after the warm-up. Raise --num-warm-iter.")
    if waited_for_cores(timings, in_turns=in_turns):
        result.notes.append(
            "Threads waited for a core, so this rate is too low: the machine was busy, or --threads is high."
        )
    if result.skipped_steps:
        result.notes.append(
            f"{result.skipped_steps} of {result.steps} timed steps had gradients that were not finite, "
            "and skipped the optimizer."
        )


def _add_scaling(result: BenchResult, single: BenchResult, replicated: bool) -> None:
    if single.error is not None or single.batch_size != result.batch_size:
        result.notes.append(
            f"No scaling efficiency: one rank alone did not run this batch. {single.error or ''}".strip()
        )
        return
    result.gmacs, result.macts = single.gmacs, single.macts
    result.flops_per_step = single.flops_per_step and single.flops_per_step * (1 if replicated else result.ranks)
    result.single_rank_samples_per_sec = single.samples_per_sec
    result.scaling_efficiency = _divided(result.samples_per_sec, (single.samples_per_sec or 0) * result.ranks)


def over_ranks(windows: Sequence[Window]) -> Window:
    """One window for all ranks: the sum of their counts, in the time that the slowest took."""
    counted = windows[:1] if windows[0].replicated else windows
    return msgspec.structs.replace(
        max(windows, key=lambda window: window.seconds),
        **{name: _total(counted, name) for name in ("samples", "tokens", "token_slots")},
    )


def _sample_rate(windows: Sequence[Window]) -> tuple[float | None, float | None, float | None]:
    rate = _divided(_total(windows, "samples"), sum(window.seconds for window in windows))
    if rate is None:
        return None, None, None
    low, high = rate_interval(rate, [(window.samples or 0) / window.seconds for window in windows])
    return rate, low, high


def _total(windows: Sequence[Window], unit: str) -> Any:
    return plus(*(getattr(window, unit) for window in windows))


def _divided(value: float | None, by: float) -> float | None:
    return None if value is None or not by else value / by


def _mean(values: Iterable[float | None], unit: float = 1) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) / unit if known else None
