"""The search: try the likely winners together, take a bundle apart where it fails or disappoints, then try the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stepwatch.analysis.intervals import MIN_ROUNDS
from stepwatch.analysis.job import pays_from
from stepwatch.experiments.jobs import OUT_OF_TIME
from stepwatch.experiments.numerics_check import Numerics
from stepwatch.experiments.running_arm import ArmFailed
from stepwatch.experiments.tune.attempts import Attempts
from stepwatch.experiments.tune.budget import Budget
from stepwatch.experiments.tune.prospects import Prospects
from stepwatch.experiments.tune.screening import WORTH_HAVING, Screened, Screening
from stepwatch.experiments.tune.search_space import Changes, Option
from stepwatch.experiments.tune.verdict import Judge
from stepwatch.records.fingerprint import Fingerprint
from stepwatch.records.formatting import size
from stepwatch.records.options import parse_bytes
from stepwatch.records.trials import Check, Warmed
from stepwatch.records.tune import CHANGED, LEVELS, UNVERIFIED, Outcome, TuneOptions, TuneTrial

_RANKS = {level: rank for rank, level in enumerate((*LEVELS, CHANGED))}
_SCREENING_SHARE = 0.025
_LEAST_COMPILE_SECONDS = 45
_FIRST_TRIALS_SECONDS = 30
"""The first trial may outlast the budget by that and six usual trials, for the starts that its check needs."""
_MAJOR_GAIN = 1.15
_SPARE_TRIALS, _FEW_TRIALS, _MANY_TRIALS = 3, 4, 8
_SURPRISING = 1.25
_DISAPPOINTING = 0.5
"""Of the gain that was expected of a bundle, as logarithms."""
_PROOF_ROUNDS = (2, 5)
_PROOF_SHARE = 0.35

Picks = Mapping[Option, Changes]


@dataclass(frozen=True)
class Candidate:
    """The baseline with some options on, and what screening found for it."""

    trial: Screened
    fits: bool
    picks: Picks = field(default_factory=dict)
    gains: Mapping[Option, float | None] = field(default_factory=dict)
    """None for an option that was timed only together with others."""
    speedup: float = 1.0
    """The whole job's speed-up over the baseline, as the product of the gains along the way."""
    level: str = "exact"
    numerics: Numerics = field(default_factory=lambda: Numerics("exact"))

    @property
    def changes(self) -> dict[str, Any]:
        return _merged(self.picks)


class Search:
    def __init__(
        self,
        screening: Screening,
        options: Sequence[Option],
        asked: TuneOptions,
        budget: Budget,
        attempts: Attempts,
        tell: Callable[[str | TuneTrial], None],
    ) -> None:
        """`tell` hears what is about to be tried, and then how it went."""
        self._screening, self._asked, self._budget, self._attempts, self._tell = (
            screening,
            asked,
            budget,
            attempts,
            tell,
        )
        self._clock = screening.launcher.clock
        self._options = [option for option in options if option.level != CHANGED or asked.change_batch]
        self._limit = parse_bytes(asked.memory_limit)
        self._prospects, self.judge = Prospects(screening), Judge(screening, self._fingerprint)
        self.baseline = Candidate(screening.looked, self._fits(screening.first))
        self.best = dict.fromkeys((*LEVELS, CHANGED) if asked.change_batch else LEVELS, self.baseline)
        self.trials: list[TuneTrial] = []
        self.untried: list[str] = []
        self._suspects: list[Option] = []
        """Options in the best so far that have yet to show that they earn their place."""
        self._waiting: list[Option] = []

    @property
    def skipped(self) -> list[str]:
        """The options that apply, and by the profile cannot matter."""
        tried = {name for trial in self.trials for name in trial.option.split(" + ")} | {*self.untried}
        return [name for name in self._prospects.hopeless if name not in tried]

    def run(self) -> None:
        wanted, options = self._asked.numerics, self._options
        within = [each for each in options if _RANKS[each.level] <= _RANKS[wanted] or each.stage == "asked"]
        beyond = [each for each in options if each not in within]
        self._waiting = [
            each for each in within if each.stage != "memory" and self._prospects.values(each, self.baseline)
        ]
        if self._waiting:  # One candidate, and one more round of it and the baseline.
            self._budget.need(3 * self.baseline.trial.seconds)
        self._screening.is_thrifty = self._affordable() < _MANY_TRIALS
        for option in (each for each in (*within, *beyond) if each.stage == "memory" and not self.baseline.fits):
            self._make_fit(option)
        for option in (each for each in within if each.stage == "asked"):
            self._try_values(option, wanted)
        bundled = self._try_likely_winners(within, wanted)
        later = [each for each in within if each.stage in ("likely", "unlikely") and each not in bundled]
        again = [each for each in bundled if each.tried_again or each.tries_all]
        self._prune(wanted)
        rest = [*again, *later, *(each for each in within if each.stage == "costly")]
        while rest:  # Each gain changes what the others can give.
            option = max(rest, key=lambda each: (each.stage != "costly", self._prospects.gain(each, self.best[wanted])))
            option = self._before_time_runs_out(rest, self.best[wanted]) or option
            rest.remove(option)
            self._try_values(option, wanted)
        self._prune(wanted)
        for option in (each for each in beyond if each.stage == "likely"):
            self._try_values(option, option.level)

    def _try_likely_winners(self, options: Sequence[Option], level: str) -> list[Option]:
        """Where there is time, each level is a bundle of its own, on top of the stricter ones."""
        base = self.best[level]
        gains = {each: self._prospects.gain(each, base) for each in options if self._prospects.values(each, base)}
        major = [each for each in gains if self._prospects.gain_alone(each, base) >= _MAJOR_GAIN]
        likely = [each for each in gains if each.stage == "likely" or (each.stage == "unlikely" and each in major)]
        likely.sort(key=lambda each: -gains[each])
        affordable = self._affordable()
        # Workers are for what loading is left once the needless part is gone.
        if any(each.on_loader and not each.adds_workers and gains[each] >= _MAJOR_GAIN for each in likely):
            likely = [each for each in likely if not each.adds_workers]
        bundles = [[each for each in likely if each.level == name] for name in LEVELS]
        if affordable < _FEW_TRIALS:
            bundles = [likely]
        elif affordable < _MANY_TRIALS and math.prod(gains[each] for each in bundles[0]) < _MAJOR_GAIN:
            bundles = [[each for each in likely if each.level != "mixed"], bundles[2]]
        return [option for bundle in bundles for option in self._try_together(bundle, level)]

    def _try_together(self, options: Sequence[Option], level: str) -> list[Option]:
        """`options` are the most promising first. Returns those that need no trial of their own."""
        base, picks = self.best[level], dict[Option, Changes]()
        for option in options:
            values = self._prospects.values(option, replace(base, picks={**base.picks, **picks}))
            if values and _merged(picks).keys().isdisjoint(values[0]):
                picks[option] = values[0]
        if not picks or not self._has_time(base, picks):
            return []
        expected = sum(math.log(self._prospects.gain(each, base)) for each in picks)
        trial, bundle = self._try(picks, level), list(picks)
        if len(bundle) > 1 and trial.outcome == "faster":
            self._suspects += bundle if math.log(trial.speedup or 1) < _DISAPPOINTING * expected else []
        elif len(bundle) > 1 and trial.outcome != "out_of_time":
            self._budget.allow_for_setback(self.baseline.trial.seconds)
            half = len(bundle) // 2
            return [*self._try_together(bundle[:half], level), *self._try_together(bundle[half:], level)]
        return bundle

    def _try_values(self, option: Option, level: str) -> None:
        tried = _merged({each: changes for each, changes in self.best[level].picks.items() if each is option})
        for changes in self._prospects.values(option, self.best[level]):
            if changes == tried or any(
                changes.items() <= each.change.items() and not option.tried_again for each in self.trials
            ):
                continue
            if any(each.change == changes and each.on_top_of == self.best[level].changes for each in self.trials):
                break
            if not (self._has_time(self.best[level], {option: changes}) and self._is_worth_its_starts(option, level)):
                self.untried += [] if option in self.best[level].picks else [option.name]
                break
            expected = self._prospects.gain(option, self.best[level])
            trial = self._try({option: changes}, level)
            # The wait for data bounds what a loader can give, so far more than its estimate may be luck.
            is_surprising = option.on_loader and (trial.speedup or 1) > _SURPRISING * expected
            if trial.outcome == "faster" and (option.stage == "unlikely" or is_surprising):
                self._suspects.append(option)
            if trial.outcome != "faster" and not option.tries_all:
                break
        self._waiting = [each for each in self._waiting if each is not option]

    # Time

    def _before_time_runs_out(self, options: Sequence[Option], base: Candidate) -> Option | None:
        """A costly option that promises much, if one more trial of another would leave it too little time."""
        costly = (each for each in options if each.stage == "costly" and self._prospects.values(each, base))
        option = next((each for each in costly if self._prospects.gain(each, base) >= _MAJOR_GAIN), None)
        room = self._budget.left - self._proof_seconds(base, is_short=True)
        return option if 0 < room - self._costly_seconds(base) < 2 * self._trial_seconds(base) else None

    def _costly_seconds(self, base: Candidate) -> float:
        return max(self._trial_seconds(base) + _LEAST_COMPILE_SECONDS, 1.5 * (base.trial.warmed.compile_seconds or 0))

    def _proof_seconds(self, base: Candidate, *, is_short: bool = False) -> float:
        """The time to keep for measuring the winner afresh. A large gain shows in few rounds."""
        one_round = self.baseline.trial.seconds + base.trial.seconds
        fewest, most = (rounds * one_round for rounds in _PROOF_ROUNDS)
        most = MIN_ROUNDS * one_round if is_short else most
        return max(fewest, min(most, _PROOF_SHARE * self._budget.seconds))

    def _trial_seconds(self, base: Candidate) -> float:
        return self._screening.seconds_to_compare(base.trial, self._screening_seconds)

    @property
    def _screening_seconds(self) -> float:
        return min(20.0, self._budget.seconds * _SCREENING_SHARE)

    def _affordable(self) -> float:
        return (self._budget.left - self._proof_seconds(self.baseline)) / self._trial_seconds(self.baseline)

    def _has_time(self, base: Candidate, picks: Picks) -> bool:
        """The first trial is always made: a tuning that has tried nothing has nothing to say."""
        costly = [option for option in picks if option.stage == "costly"]
        proof = self._proof_seconds(base, is_short=any(self._prospects.gain(o, base) >= _MAJOR_GAIN for o in costly))
        needed, room = self._trial_seconds(base), self._budget.left - proof
        self._budget.expect(needed * max(1, len(self._waiting)), afterwards=proof)
        self._screening.deadline = self._clock() + (
            room if self.trials else max(room, _FIRST_TRIALS_SECONDS + 6 * needed)
        )
        return self._costly_seconds(base) < room if costly else needed < room or not self.trials

    def _is_worth_its_starts(self, option: Option, level: str) -> bool:
        """While there is one candidate, its trial can count as a round of its proof. So a second costs three starts."""
        best = self.best[level]
        is_dear = len(self.trials) == 1 and best.picks and best.trial.trial and self._affordable() < _SPARE_TRIALS
        return not is_dear or option.stage == "asked" or self._prospects.gain(option, best) >= _MAJOR_GAIN

    def _fingerprint(self, changes: Changes, check: Check) -> Fingerprint:
        """A verdict that needs one more start may make a small budget too small."""
        if not self.trials:
            self._budget.need(self._screening.start_seconds + 2 * self.baseline.trial.seconds)
        return self._screening.fingerprint(changes, check)

    # Trials

    def _try(self, added: Picks, level: str) -> TuneTrial:
        base = self.best[level]
        picks = {**base.picks, **added}

        def is_better(screened: Screened) -> bool:
            fits = self._fits(screened.warmed)
            return (fits or not base.fits) and (screened.estimate.is_gain or (fits and not base.fits))

        trial, screened, candidate = self._attempt(added, base.changes, picks, base, is_better)
        self._waiting = [each for each in self._waiting if each not in added]
        if screened is not None and candidate is not None:
            gain = math.exp(screened.estimate.log)
            gains = {each: gain * (base.gains.get(each) or 1) if len(added) == 1 else None for each in added}
            self._keep_if_best(replace(candidate, gains={**base.gains, **gains}, speedup=base.speedup * gain))
            trial.outcome = "faster"
            if self.best[level].picks == picks:
                self._screening.promote()
            else:
                trial.outcome, trial.reason = "wrong", f"it is not {level}"
        elif screened is not None and not self._fits(screened.warmed) and trial.outcome == "no_gain":
            trial.outcome, trial.reason = "too_big", f"needs {size(screened.warmed.peak_memory_bytes)}"
        elif screened is not None and trial.outcome == "no_gain" and screened.costs.once > base.trial.costs.once + 1:
            steps = pays_from(base.trial.costs, screened.costs)
            trial.reason = (
                f"it pays only from about {steps:,} steps" if steps and steps > self._screening.job_steps else None
            )
        return self._record(trial)

    def _attempt(
        self, options: Picks, against: Changes, picks: Picks, base: Candidate, is_wanted: Callable[[Screened], bool]
    ) -> tuple[TuneTrial, Screened | None, Candidate | None]:
        """Time `picks`, which differ from `against` by `options`, and check them if they are wanted."""
        name, changes, started = " + ".join(each.name for each in options), _merged(picks), self._clock()
        trial = TuneTrial(option=name, change=_merged(options), on_top_of=base.changes, outcome="no_gain")
        self._tell(name if options.keys() <= picks.keys() else f"without {name}")
        expected = max((option.level for option in picks), key=_RANKS.__getitem__, default="exact")
        if (attempt := self._attempts.take_earlier(against, changes)) is None:
            attempt = self._attempts.new(against, changes)
            try:
                attempt.screened = self._screening.compare(
                    against,
                    changes,
                    self._screening_seconds,
                    on_loader=any(each.on_loader for each in options),
                    is_erratic=all(each.is_erratic for each in options),
                )
                if is_wanted(attempt.screened):
                    attempt.numerics = self.judge.numerics_of(changes, attempt.screened, expected, base.numerics)
            except ArmFailed as failed:
                attempt.screened, attempt.failure = None, failed.failure.message
            if attempt.failure != OUT_OF_TIME.message:
                self._attempts.add(attempt)
        trial.elapsed_sec, screened, numerics = self._clock() - started, attempt.screened, attempt.numerics
        if screened is None:
            trial.outcome = "out_of_time" if attempt.failure == OUT_OF_TIME.message else "failed"
            trial.reason = attempt.failure
            return trial, None, None
        trial.speedup, trial.peak_memory_bytes = math.exp(screened.estimate.log), screened.warmed.peak_memory_bytes
        if numerics is None:
            return trial, screened, None
        trial.numerics, trial.reason = numerics.level, numerics.reason
        trial.errors = {name: error for name, error in numerics.errors.items() if math.isfinite(error)}
        if numerics.level is None or numerics.reason:
            trial.outcome = "wrong"
            return trial, screened, None
        level = expected if numerics.level == UNVERIFIED else numerics.level
        return trial, screened, Candidate(screened, self._fits(screened.warmed), picks, level=level, numerics=numerics)

    def _record(self, trial: TuneTrial, outcome: Outcome | None = None) -> TuneTrial:
        trial.outcome = outcome or trial.outcome
        self.trials.append(trial)
        self._tell(trial)
        return trial

    def _keep_if_best(self, candidate: Candidate) -> None:
        """Keep it at each level where it is the best. A changed batch builds on no looser level than was asked for."""
        for level, best in self.best.items():
            loosest = self._asked.numerics if level == CHANGED and candidate.level != CHANGED else level
            is_better = (candidate.fits, candidate.speedup) > (best.fits, best.speedup)
            if is_better and _RANKS[candidate.level] <= _RANKS[loosest]:
                self.best[level] = candidate

    def _make_fit(self, option: Option) -> None:
        """Take the least of the option that fits; or, if none does, the most, for other options to build on."""
        level = max(option.level, "close", key=_RANKS.__getitem__)
        tried = self.best[level]
        base = self.baseline if tried.fits else tried
        for changes in self._prospects.values(option, base):
            if not self._has_time(base, {option: changes}):
                self.untried.append(option.name)
                return
            picks = {**base.picks, option: changes}
            trial, screened, candidate = self._attempt({option: changes}, {}, picks, base, lambda _: True)
            if screened is not None and candidate is not None:
                candidate = replace(candidate, gains=dict.fromkeys(picks), speedup=math.exp(screened.estimate.log))
                self._keep_if_best(candidate)
                self.best[level] = self.best[level] if self.best[level].fits else candidate
                trial.outcome = "kept" if candidate.fits else "too_big"
                trial.reason = f"{'fits in' if candidate.fits else 'needs'} {size(screened.warmed.peak_memory_bytes)}"
            if self._record(trial).outcome != "too_big":
                return

    def _prune(self, level: str) -> None:
        """Try the best without each suspect, the least promising first."""
        suspects, self._suspects = self._suspects, []
        if suspects:
            self._screening.start_afresh()
        for option in reversed(suspects):
            best = self.best[level]
            is_alone = len(best.picks) < 2 and option.stage != "unlikely"
            if option in best.picks and not is_alone and self._has_time(best, {option: {}}):
                self._try_without(option, best, level)

    def _try_without(self, option: Option, best: Candidate, level: str) -> None:
        rest = {other: changes for other, changes in best.picks.items() if other != option}

        def may_go(screened: Screened) -> bool:
            # A likely option that has won once gets the benefit of the doubt. An unlikely one must win twice.
            benefit = screened.estimate.error * (-1 if option.stage == "unlikely" else 0.5)
            return -screened.estimate.log + benefit < WORTH_HAVING and self._fits(screened.warmed)

        trial, screened, lighter = self._attempt({option: best.picks[option]}, best.changes, rest, best, may_go)
        if screened is None:  # The rest needs the option, or the time is up.
            return
        trial.on_top_of, trial.speedup, trial.reason = _merged(rest), math.exp(-screened.estimate.log), None
        self.best[level] = replace(best, gains={**best.gains, option: trial.speedup})
        if lighter is not None:
            lighter = replace(
                lighter, gains={each: best.gains[each] for each in rest}, speedup=best.speedup / trial.speedup
            )
            for other, held in self.best.items():  # A stricter level may have the same winner.
                if other == level or (held.picks == best.picks and _RANKS[lighter.level] <= _RANKS[other]):
                    self.best[other] = lighter
            self._keep_if_best(lighter)
            self._screening.promote()
        self._record(trial, "kept" if lighter is None else "dropped")

    def _fits(self, warmed: Warmed) -> bool:
        return self._limit is None or (warmed.peak_memory_bytes or 0) <= self._limit


def _merged(picks: Picks) -> dict[str, Any]:
    return {name: value for changes in picks.values() for name, value in changes.items()}
