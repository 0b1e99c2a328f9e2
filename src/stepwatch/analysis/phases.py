"""Time by phase, with all that no phase claimed under `other`."""

from collections import Counter
from collections.abc import Iterable

from stepwatch.records.steplog import GRADIENT_WAIT, PHASES, Block, Lines


def phase_seconds(blocks: list[Block], *, host: bool = False) -> dict[str, float]:
    """The phases that were observed, and `other` for all the rest."""
    totals: dict[str, float] = {}
    for block in blocks:
        for name, seconds in (block.host_phases if host else block.phases).items():
            totals[name] = totals.get(name, 0.0) + seconds
    return with_other(totals, sum(block.seconds for block in blocks))


def with_other(laps: dict[str, float], whole: float) -> dict[str, float]:
    phases = {name: laps[name] for name in PHASES[:-1] if name in laps}
    if GRADIENT_WAIT in laps:
        phases["backward"] = phases.get("backward", 0.0) + laps[GRADIENT_WAIT]
    return {**phases, "other": max(0.0, whole - sum(phases.values()))}


def phase_share(blocks: list[Block], *, host: bool = False) -> dict[str, float | None]:
    phases = phase_seconds(blocks, host=host)
    whole = sum(phases.values())
    return {name: phases[name] / whole if name in phases and whole > 0 else None for name in PHASES}


def hottest_line(many: Iterable[Lines], phase: str) -> str | None:
    """The line that had at least half of the phase's sampled time."""
    seconds: Counter[str] = Counter()
    for lines in many:
        seconds.update(lines.get(phase, {}))
    top = seconds.most_common(1)
    return top[0][0] if top and top[0][1] >= seconds.total() / 2 else None
