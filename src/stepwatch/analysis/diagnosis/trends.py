"""What gets worse as a run goes on: its memory, or its step time."""

from itertools import pairwise

import numpy as np

from stepwatch.analysis.diagnosis.wording import mebibytes, span
from stepwatch.analysis.history import History, step_seconds, windows
from stepwatch.analysis.phases import hottest_line, phase_seconds
from stepwatch.analysis.rates import Work
from stepwatch.records.steplog import Block
from stepwatch.records.training import Finding

MIN_STEPS = 24
MIN_GROWTH_BYTES = 64 * 2**20
MIN_LOST_SECONDS = 0.25
LONG_RUN_SECONDS = 60.0
WINDOWS = 6


def memory_growth(history: History) -> Finding | None:
    """Steady growth to the very end. An allocator's pools and a cache that fills both level off."""
    environment = history.start.environment
    # After the last step, a script may free everything or load something new.
    readings = [reading for reading in history.readings if history.warmup < reading.step < history.total.steps]
    for place in ("device", "host"):
        known = {r.step: used for r in readings if (used := getattr(r, f"{place}_memory_bytes")) is not None}
        if len(known) < 5 or history.work.steps < MIN_STEPS:
            continue
        steps, used = np.array(sorted(known.items()), dtype=np.float64).T
        growth = used[-1] - used[0]
        quarters = np.diff(np.interp(np.linspace(steps[0], steps[-1], 5), steps, used))
        if growth < MIN_GROWTH_BYTES or quarters.min() < 0.1 * growth or np.corrcoef(steps, used)[0, 1] < 0.95:
            continue
        a_step = growth / (steps[-1] - steps[0])
        message = (
            f"{place.capitalize()} memory grew steadily from {mebibytes(used[0])} to {mebibytes(used[-1])} between"
            f" steps {steps[0]:,.0f} and {steps[-1]:,.0f}: {mebibytes(a_step * 1000)} in every 1,000 steps."
        )
        capacity = environment and getattr(environment, f"{place}_memory_bytes")
        if capacity and capacity > used[-1]:
            left = float(f"{(capacity - used[-1]) / a_step:.2g}")
            message += f" At that rate all {mebibytes(capacity)} would be gone within {left:,.0f} more steps."
        advice = (
            "Look for tensors that are kept from step to step, such as losses or outputs in a list or a running sum."
            " Keep loss.item() instead, or a bounded number of detached tensors."
        )
        return Finding(kind="memory_growth", message=message, advice=advice)
    return None


def slowdown(history: History) -> Finding | None:
    """Judged by each stretch's quicker steps, which noise touches least."""
    blocks = _of_one_model(history)
    parts, seconds = windows(blocks, WINDOWS), step_seconds(blocks)
    if len(seconds) < MIN_STEPS or len(parts) < 3:
        return None
    stretches = np.array_split(seconds, WINDOWS)
    levels = [float(np.quantile(stretch, 0.2)) for stretch in stretches]
    if min(levels) <= 0:
        return None
    factor = levels[-1] / levels[0] / _innocent_factor(history, parts[0], parts[-1])
    steady = all(later > 1.02 * earlier for earlier, later in pairwise(levels))
    lasting = min(levels[-2:]) > 1.8 * max(levels[:2]) or sorted(levels)[1:] == levels[1:]
    if not ((steady and factor >= (1.2 if seconds.sum() > LONG_RUN_SECONDS else 1.6)) or (lasting and factor >= 2.5)):
        return None
    lost = sum(max(0.0, level - levels[0]) * len(stretch) for level, stretch in zip(levels, stretches, strict=True))
    if lost < MIN_LOST_SECONDS:
        return None
    early, late = ({name: s / Work.of(p).steps for name, s in phase_seconds(p).items()} for p in (parts[0], parts[-1]))
    phase = max(late, key=lambda name: late[name] - early.get(name, 0.0))
    most = f", most of all in {phase}" if len(late) > 1 else ""
    return Finding(
        kind="slowdown",
        message=f"Steps went from {span(levels[0])} at the start to {span(levels[-1])} at the end{most}.",
        advice=(
            "Look for work that grows with the run: a list that is gone over each step, a graph that is never"
            " detached, or hooks that pile up. If there is none, check for denormal numbers and thermal throttling."
        ),
        time_share=min(1.0, lost / history.work.seconds),
        location=hottest_line([block.lines for block in parts[-1]], phase),
    )


def _of_one_model(history: History) -> list[Block]:
    """The longest stretch in which the model that is trained stays the same size."""
    edges = pairwise([0, *history.facts.model_changes, history.total.steps])
    stages = ([b for b in history.measured if low <= b.first <= high - len(b.step_us)] for low, high in edges)
    return max(stages, key=lambda blocks: Work.of(blocks).seconds)


def _innocent_factor(history: History, start: list[Block], end: list[Block]) -> float:
    """How much slower the end may be for having larger batches, or for sharing its cores with more processes."""
    factor, early, late = 1.0, Work.of(start), Work.of(end)
    for unit in ("samples", "token_slots"):
        before, after = getattr(early, unit), getattr(late, unit)
        if before and after:
            factor = max(factor, (after / late.steps) / (before / early.steps))
    starved = [
        history.starved_share(part[0].first, part[0].first + Work.of(part).steps) or 0.0 for part in (start, end)
    ]
    # Threads that work together all wait when any one of them has no core.
    threads = 1 if history.on_accelerator else history.threads or 1
    lost = max(0.0, starved[1] - starved[0]) / max(0.05, 1 - starved[0])
    return factor / max(0.05, 1 - threads * lost)
