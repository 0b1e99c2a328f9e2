"""Which level of numerics a candidate reaches. Further runs of the baseline are made only when a verdict needs them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

from stepwatch.analysis.numerics import Errors, errors_of, tolerances_at, worst_excess
from stepwatch.experiments.tuning.options import Changes
from stepwatch.records.fingerprint import Fingerprint
from stepwatch.records.settings import LOADER_SETTINGS
from stepwatch.records.trials import Check
from stepwatch.records.tune import UNVERIFIED

_NUDGE_ROUNDINGS = 8
_FLOAT32_ROUNDING = 2**-23


@dataclass(frozen=True)
class Ruling:
    level: str | None
    """None for a candidate that is wrong."""
    errors: Errors = field(default_factory=dict)
    tolerances: Errors = field(default_factory=dict)
    reason: str | None = None
    same_distribution: bool = False


class Judge:
    def __init__(self, reference: Fingerprint, rounding: float, run: Callable[[Changes, Check], Fingerprint]) -> None:
        """`run` takes the fingerprint of the baseline with some changes, in a fresh process."""
        self._reference, self._run = reference, run
        self._nudge = max(rounding, _NUDGE_ROUNDINGS * _FLOAT32_ROUNDING)
        self._baseline = cache(lambda check: run({}, check))
        self._workers_redraw = False
        self.repeats_exactly: bool | None = None
        self.is_repeatable = True

    def rule(self, changes: Changes, fingerprint: Fingerprint) -> Ruling:
        if "loader_workers" in changes and fingerprint.batches != self._reference.batches and self._repeats():
            self._workers_redraw = True
            rest = _without_workers(changes)
            fingerprint = self._run(rest, Check()) if rest else self._reference
        ruling = self._rule(changes, fingerprint)
        if "loader_workers" in changes and self._workers_redraw:
            return replace(ruling, level="close" if ruling.level == "exact" else ruling.level, same_distribution=True)
        return ruling

    def _rule(self, changes: Changes, fingerprint: Fingerprint) -> Ruling:
        if fingerprint.digest == self._reference.digest:
            self.repeats_exactly = True
            return Ruling("exact")
        level = "mixed" if changes.keys() & {"precision", "tf32"} else "close"
        errors = errors_of(self._reference, fingerprint)
        if errors and worst_excess(errors, tolerances_at(level)) is None:
            return Ruling(level, errors, tolerances_at(level))
        if not self._repeats():
            return Ruling(UNVERIFIED)
        if not errors:
            return Ruling(None, reason="its results differ, and hold no floating-point numbers to say by how much")
        check, reference = Check(), self._reference
        if reference.draws_random_numbers and not fingerprint.draws_random_numbers:
            return Ruling(None, reason="it draws no random numbers, and the baseline does")
        if reference.draws_random_numbers:  # One seed gives other masks in another layout, type or compiler.
            check = Check(calm=True)
            reference = self._baseline(check)
            errors = errors_of(reference, self._run(_without_workers(changes), check))
        tolerances = tolerances_at(level)
        if level == "close" and worst_excess(errors, tolerances):
            tolerances = tolerances_at(level, errors_of(reference, self._baseline(replace(check, nudge=self._nudge))))
        if (name := worst_excess(errors, tolerances)) is None:
            return Ruling(level, errors, tolerances)
        how = (
            f"off by {errors[name]:.2g}, past {tolerances[name]:.2g}"
            if errors[name] < math.inf
            else "not finite, or of another shape"
        )
        return Ruling(None, errors, tolerances, f"{name.replace('_', ' ')} {how}")

    def _repeats(self) -> bool:
        if self.repeats_exactly is None:
            again = self._baseline(Check())
            self.repeats_exactly = again.digest == self._reference.digest
            errors = errors_of(self._reference, again)
            # Atomic additions on an accelerator differ in rounding alone, which leaves `close` open to a check.
            is_near = again.batches == self._reference.batches and errors.get("loss", errors.get("outputs", 1)) < 1e-4
            self.is_repeatable = self.repeats_exactly or is_near
        return self.is_repeatable


def _without_workers(changes: Changes) -> Changes:
    return {name: value for name, value in changes.items() if name not in LOADER_SETTINGS}
