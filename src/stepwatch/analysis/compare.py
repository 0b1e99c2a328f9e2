"""The speed-ups of a comparison, worked out from its rounds."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any

import msgspec

from stepwatch.analysis.bench import over_ranks, result_of
from stepwatch.analysis.intervals import (
    EARLY_RISK,
    FINAL_RISK,
    MIN_ROUNDS,
    Ratio,
    paired_ratio,
    rounds_to_decide,
    t_quantile,
)
from stepwatch.records.bench import BenchResult
from stepwatch.records.compare import LETTERS, ArmChange, Ending, PhaseChange, Round
from stepwatch.records.formatting import plural
from stepwatch.records.trials import Window

PHASES = ("data", "forward", "backward", "optimizer")
_SHORT_RUN_STEPS = 10


def ratios_of(rounds: Sequence[Round], fewest_rounds: int = MIN_ROUNDS) -> list[Ratio]:
    """The ratio of each further arm to the first."""
    first, *others = (_costs(arm) for arm in _windows(rounds))
    return [paired_ratio(first, costs, fewest_rounds) for costs in others]


def changes_of(rounds: Sequence[Round], ending: Ending | None, margin: float, elapsed: float) -> list[ArmChange]:
    ratios, windows = ratios_of(rounds), _windows(rounds)
    # Only the clock is blind to the figures. Whatever else ends a comparison gets the wider interval of an early look.
    risk = (FINAL_RISK if ending == "budget" else EARLY_RISK) / len(ratios)
    changes = []
    for number, ratio in enumerate(ratios, 1):
        change = ArmChange(arm=LETTERS[number], **msgspec.structs.asdict(ratio.change(risk, margin)))
        if change.verdict == "undecided" and (needed := rounds_to_decide(ratio, FINAL_RISK / len(ratios), margin)):
            change.budget_needed_sec = elapsed + (needed - len(rounds)) * fmean(each.seconds for each in rounds)
        change.phases = _phase_changes(windows[0], windows[number], risk)
        changes.append(change)
    return changes


def results_of(rounds: Sequence[Round]) -> list[BenchResult]:
    in_turns = any(each.interleaved for each in rounds)
    return [result_of(trials, in_turns=in_turns) for trials in zip(*(each.trials for each in rounds), strict=True)]


def differences_in_work(results: Sequence[BenchResult]) -> list[str]:
    """What a reader must know before taking the speed-up for that of the same work."""
    notes = []
    facts: list[tuple[str, Callable[[BenchResult], Any]]] = [
        ("Batch sizes", lambda result: result.batch_size),
        ("Inputs", lambda result: result.seq_len or (result.input_size and "×".join(map(str, result.input_size)))),
        ("Devices", lambda result: result.device),
    ]
    for title, fact in facts:
        values = [fact(result) for result in results]
        if len(set(values) - {None}) > 1:
            listed = ", ".join(f"{value} in {letter}" for value, letter in zip(values, LETTERS, strict=False) if value)
            notes.append(f"{title} differ: {listed}. The speed-up is that of samples/s.")
    if any(result.samples_per_sec is None for result in results):
        notes.append("Without a count of samples, the speed-up is that of steps/s.")
    steps = min((result.steps or 0) // result.repeats for result in results)
    if steps < _SHORT_RUN_STEPS:
        notes.append(
            f"Each process was timed for {plural(steps, 'step')}, so a cost that comes less often may be "
            "missed. Raise --budget or --num-bench-iter."
        )
    return notes


def _windows(rounds: Sequence[Round]) -> list[list[Window]]:
    """The timed windows by arm and then by round. If one arm could not count samples, all count steps instead."""
    windows = [
        [over_ranks([each.timing.window for each in trial.measurements if each.timing]) for trial in trials]
        for trials in zip(*(each.trials for each in rounds), strict=True)
    ]
    if all(window.samples for arm in windows for window in arm):
        return windows
    return [[msgspec.structs.replace(window, samples=len(window.step_seconds)) for window in arm] for arm in windows]


def _costs(windows: Sequence[Window], phase: str | None = None) -> list[float]:
    """Each window's seconds per sample, in all or in one phase."""
    return [(each.phase_seconds.get(phase, 0.0) if phase else each.seconds) / (each.samples or 1) for each in windows]


def _phase_changes(first: Sequence[Window], other: Sequence[Window], risk: float) -> list[PhaseChange]:
    if not all(window.phase_seconds for window in (*first, *other)):
        return []
    wholes = _costs(first)  # Each round has its own, so that a machine that drifts does not blur a large change.
    changes = []
    for phase in PHASES:
        before, after = _costs(first, phase), _costs(other, phase)
        gaps = [(b - a) / whole for a, b, whole in zip(before, after, wholes, strict=True)]
        change = PhaseChange(phase=phase, change=fmean(gaps), change_low=None, change_high=None)
        if len(gaps) >= MIN_ROUNDS:
            half = t_quantile(1 - risk / len(PHASES) / 2, len(gaps) - 1) * stdev(gaps) / math.sqrt(len(gaps))
            change.change_low, change.change_high = change.change - half, change.change + half
        changes.append(change)
    return changes
