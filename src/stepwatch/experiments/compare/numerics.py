"""Whether an arm computes what A does. It is `different` only where neither chance nor rounding can explain it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from stepwatch.analysis.numerics import (
    Errors,
    errors_of,
    gradient_errors,
    is_finite,
    starts_alike,
    tolerances_at,
    trained_only_in,
    worst_excess,
)
from stepwatch.analysis.weight_layout import WeightLayout, shared_layout
from stepwatch.experiments.numerics_check import NumericsCheck
from stepwatch.experiments.running_arm import ArmFailed, Launcher
from stepwatch.experiments.subject import Subject
from stepwatch.records.bench import BenchResult
from stepwatch.records.compare import LETTERS
from stepwatch.records.fingerprint import Fingerprint
from stepwatch.records.settings import LOWER_PRECISION_SETTINGS, Settings
from stepwatch.records.trials import ArmSpec, Check, Schedule, Warmed

_CHANCE_FACTOR = 10
"""A difference counts only if it is this many times that between two runs of one arm."""
_REPEATS_OF_THE_SAME_CODE = 6
"""A program that tosses one unseeded coin repeats itself half of the time."""
_FIRST_STEP_ERRORS = ("loss", "gradients", "worst_gradient", "gradient_sizes", "vanished_gradient", "first_update")
_LEAST_LOSS_SCALE = 64
_UNSEEDED = "A generator may be unseeded, or the device may add in any order."


@dataclasses.dataclass
class ArmNumerics:
    """These become the fields of an `ArmChange`."""

    numerics: str
    numerics_reason: str | None = None
    differing_gradients: list[str] = dataclasses.field(default_factory=list)
    without_gradients: list[str] = dataclasses.field(default_factory=list)
    new_gradients: list[str] = dataclasses.field(default_factory=list)


class CheckedRuns:
    """The checked steps of each arm. A script's first are those of its look, and no run is made twice."""

    def __init__(self, subject: Subject, arms: Sequence[ArmSpec], launcher: Launcher) -> None:
        self.arms, self._subject, self._launcher = arms, subject, launcher
        self._done = {(arm, Check(), 0): look for arm, look in enumerate(subject.looks)}

    def of(self, arm: int, check: Check = Check(), repeat: int = 0) -> Warmed:  # noqa: B008  It is frozen.
        if (key := (arm, check, repeat)) not in self._done:
            # Only a survey tells whether an accelerator's products are in TF32.
            surveys = self._subject.on_accelerators and key[1:] == (Check(), 0)
            check = dataclasses.replace(check, steps=self._subject.checked_steps, describes=True, survey=surveys)
            schedule = Schedule(warmup_steps=int(surveys))
            spec = dataclasses.replace(self.arms[arm], number=arm, check=check, schedule=schedule)
            running = self._launcher.start(spec, 0)  # On one interpreter, so that sets of strings have one order.
            running.close()
            self._done[key] = running.warmed
        return self._done[key]


def numerics_of(runs: CheckedRuns, arm: int, results: Sequence[BenchResult]) -> ArmNumerics:
    """`results` are those of the first round. They may show that there is nothing to run."""
    letter, a, b = LETTERS[arm], results[0], results[arm]
    if a.batch_size != b.batch_size and a.samples_per_step != b.samples_per_step:
        return _unverified(f"{letter} has another batch size.")
    if runs.arms[0].script is None and a.parameters != b.parameters:  # A script's count leaves out what is frozen.
        return _unverified(f"{letter} has another model.")
    try:
        return _Pair(runs, arm).numerics()
    except ArmFailed as failed:
        return _unverified(f"A check of {LETTERS[failed.spec.number]} failed. {failed.failure.message}")


class _Pair:
    """A and one other arm, which is called B here."""

    _layout: WeightLayout

    def __init__(self, runs: CheckedRuns, arm: int) -> None:
        self._runs, self._arm, self._letter = runs, arm, LETTERS[arm]
        self._specs, self._firsts = (runs.arms[0], runs.arms[arm]), (runs.of(0), runs.of(arm))
        self._roundings = [_rounding_of(each) for each in self._firsts]
        settings = [[getattr(each.settings, name) for name in LOWER_PRECISION_SETTINGS] for each in self._specs]
        self._level = "close" if settings[0] == settings[1] and len(set(self._roundings)) == 1 else "mixed"
        self._last_check = Check()
        """That of the latest runs of both."""

    def numerics(self) -> ArmNumerics:
        a, b = (_fingerprint_of(each) for each in self._firsts)
        if a.is_blank:
            return _unverified("In the checked steps, A moved no weight and returned nothing to compare.")
        if a.digest == b.digest:
            return ArmNumerics("exact")
        if (layout := shared_layout(a, b)) is None:
            return _unverified(f"{self._letter} has another model.")
        self._layout = layout
        a, b = self._run(0), self._run(self._arm)
        lost, gained = trained_only_in(a, b), trained_only_in(b, a)
        found = self._judge(a, b, trains_others=bool(lost or gained))
        found.without_gradients, found.new_gradients = lost, gained
        if found.numerics == "different":
            differing = {*found.differing_gradients, *lost, *gained}
            found.differing_gradients = [name for name in dict.fromkeys(a.names) if name in differing]
        return found

    def _judge(self, a: Fingerprint, b: Fingerprint, *, trains_others: bool) -> ArmNumerics:
        errors, tolerances = errors_of(a, b, self._level), tolerances_at(self._level)
        obstacle = self._obstacle(a, b)
        is_within = errors and not trains_others and worst_excess(errors, tolerances) is None
        if is_within and (self._level == "close" or not obstacle):
            return ArmNumerics(self._level)
        if obstacle:
            return _unverified(obstacle)
        has_same_masks = a.draws == b.draws and errors.get("loss", math.inf) <= tolerances_at("close")["loss"]
        if trains_others and has_same_masks:
            return self._different_unless_by_chance(errors, None)

        reference = msgspec.structs.replace(a, draws_random_numbers=a.draws_random_numbers and not has_same_masks)
        check = NumericsCheck(reference, self._roundings[0], self._run_for_check)
        found = check.classify_at(self._level, {"arm": self._letter}, b)
        if not check.is_repeatable:
            return _unverified(f"Two runs of A differ from each other. {_UNSEEDED}")
        draw_otherwise = a.draws != b.draws
        a, b = self._run(0, self._last_check), self._run(self._arm, self._last_check)
        if found.level is not None and not trains_others:
            # With the same draws and other results, a dropout layer may have moved.
            only_masks_differ = draw_otherwise and a.dropout_rates and a.dropout_rates == b.dropout_rates
            if self._last_check.without_dropout and not (only_masks_differ or self._differ_in_settings_alone()):
                return _unverified(
                    f"With dropout off, {self._letter} agrees with A. With it on, it has other masks or another rate."
                )
            caveat = "That is with dropout off, since one seed gives them other masks."
            return ArmNumerics(found.level, caveat if self._last_check.without_dropout else None)
        first_errors = {name: error for name, error in found.errors.items() if name in _FIRST_STEP_ERRORS}
        steps = 1 if worst_excess(first_errors, found.tolerances) else None
        if a.draws[:steps] != b.draws[:steps]:
            return _unverified(f"{self._letter} draws other random numbers than A, so their steps cannot be compared.")
        reason = found.reason and f"{found.reason[0].upper()}{found.reason[1:]}."
        return self._different_unless_by_chance(found.errors or errors, reason, found.tolerances)

    def _obstacle(self, a: Fingerprint, b: Fingerprint) -> str | None:
        """Why their results would differ even if they computed the same thing."""
        advice = "That may be meant, or come from other draws or from a generator that is not seeded."
        is_cast = self._specs[0].settings.precision != self._specs[1].settings.precision  # Held batches are cast too.
        if not starts_alike(a, b):
            return f"{self._letter} starts from other weights than A. {advice}"
        if a.batches != b.batches and not (is_cast and self._differ_in_settings_alone()):
            return f"{self._letter} gets other batches than A. {advice}"
        if not is_finite(a):
            return "A's own results are not finite."
        sizes = sorted(abs(each.losses[0] or 0) for each in (a, b) if each.losses)
        if self._level == "mixed" and len(sizes) == 2 and sizes[1] > _LEAST_LOSS_SCALE * sizes[0]:
            return "Their precisions differ, and one of them seems to scale its loss."
        return None

    def _different_unless_by_chance(
        self, errors: Errors, reason: str | None, tolerances: Errors | None = None
    ) -> ArmNumerics:
        if self._specs[0] == self._specs[1]:
            return _unverified(f"Two runs of A differ from each other. {_UNSEEDED}")
        tolerances = tolerances or tolerances_at(self._level)
        for repeat in range(1, 1 + (_REPEATS_OF_THE_SAME_CODE if self._run_the_same_code() else 1)):
            for arm in (0, self._arm):
                if not _repeats(self._run(arm), self._run(arm, repeat=repeat), errors, tolerances):
                    return _unverified(f"Two runs of {LETTERS[arm]} differ from each other. {_UNSEEDED}")
        by_name = gradient_errors(self._run(0, self._last_check), self._run(self._arm, self._last_check), self._level)
        differing = [name for name, error in by_name.items() if error > tolerances["worst_gradient"]]
        return ArmNumerics("different", reason, differing)

    def _run(self, arm: int, check: Check = Check(), repeat: int = 0) -> Fingerprint:  # noqa: B008
        return self._layout.arrange(_fingerprint_of(self._runs.of(arm, check, repeat)))

    def _run_for_check(self, changes: Mapping[str, Any], check: Check) -> Fingerprint:
        if changes:
            self._last_check = check
            return self._run(self._arm, check)
        return self._run(0, check, repeat=int(check == Check()))

    def _differ_in_settings_alone(self) -> bool:
        a, b = (dataclasses.replace(each, settings=Settings()) for each in self._specs)
        return a == b

    def _run_the_same_code(self) -> bool:
        """As far as can be seen: a file that is not imported, such as a config, may still differ."""

        def code_of(spec: ArmSpec, warmed: Warmed) -> object:
            words = [word for word in spec.script.command if not word.endswith(".py")] if spec.script else spec.name
            return words, spec.settings, spec.options, sorted(filter(None, warmed.sources.values()))

        a, b = map(code_of, self._specs, self._firsts)
        return a == b


def _repeats(first: Fingerprint, again: Fingerprint, errors: Errors, tolerances: Errors) -> bool:
    """Whether two runs of one arm are far nearer to each other than the two arms are."""
    if first.digest == again.digest:
        return True
    own = errors_of(first, again)
    is_near = all(_CHANCE_FACTOR * own[name] < max(errors.get(name, 0), tolerances[name]) for name in own)
    return bool(own) and is_near and first.gets_gradient == again.gets_gradient


def _fingerprint_of(warmed: Warmed) -> Fingerprint:
    assert warmed.fingerprint is not None
    return warmed.fingerprint


def _rounding_of(warmed: Warmed) -> float:
    return max(_fingerprint_of(warmed).rounding, warmed.survey.rounding if warmed.survey else 0)


def _unverified(reason: str) -> ArmNumerics:
    return ArmNumerics("unverified", reason)
