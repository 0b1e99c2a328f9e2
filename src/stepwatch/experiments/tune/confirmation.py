"""Measuring the winners afresh, as `compare` does. The search picked them for their figures, which flatters those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from stepwatch.analysis.compare import ratios_of, results_of
from stepwatch.analysis.intervals import FINAL_RISK, MIN_ROUNDS, Ratio, paired_ratio
from stepwatch.analysis.job import check_losses, costs_in, job_seconds, mean_costs, rehearsed_in
from stepwatch.experiments.interleave import Rounds
from stepwatch.experiments.numerics_check import Numerics
from stepwatch.experiments.running_arm import ArmFailed
from stepwatch.experiments.subject import varied
from stepwatch.experiments.tune.screening import Screening
from stepwatch.experiments.tune.search import Candidate
from stepwatch.experiments.tune.verdict import Judge
from stepwatch.records.bench import BenchResult
from stepwatch.records.compare import Change, CompareOptions, Round
from stepwatch.records.job import JobCosts, LossCheck, Rehearsed
from stepwatch.records.trials import Trial
from stepwatch.records.tune import CHANGED

_WANTED_ROUNDS = 5
FEWEST_ROUNDS = 2
_MOST_ROUNDS_PAST_THE_BUDGET = 4
_PROMISING = 1.15
_NO_MARGIN = 1e-9
_NARROW, _NARROW_SHARE = 0.02, 0.1
"""An interval needs no more rounds once it is within that much, or that share of the gain; all as logarithms."""
_MOST_UNSEEN_SHARE = 0.02


@dataclass(frozen=True)
class Proof:
    """What the rounds showed of one candidate."""

    candidate: Candidate
    step: Change
    job: Change
    result: BenchResult
    costs: JobCosts
    numerics: Numerics
    losses: LossCheck | None


class Confirmation:
    def __init__(
        self, screening: Screening, baseline: Candidate, candidates: Sequence[Candidate], seconds: float
    ) -> None:
        """The first candidate is always measured, and each further one if there is time."""
        self._screening, self._seconds = screening, seconds
        self.measured = [baseline, candidates[0]]
        for candidate in candidates[1:]:
            if _WANTED_ROUNDS * sum(each.trial.seconds for each in [*self.measured, candidate]) < seconds:
                self.measured.append(candidate)
        self.rounds: list[Round] = []
        self._reused = 0
        self.failures: list[tuple[Candidate, ArmFailed]] = []

    def first_round(self, *, was_only_candidate: bool) -> list[Round]:
        """Where starts are dear, the search's own two rehearsals. They flatter nothing if there was no choice."""
        trials = [each.trial.trial for each in self.measured if each.trial.trial is not None]
        seconds = sum(each.trial.seconds for each in self.measured)
        if not was_only_candidate or len(trials) != 2 or _WANTED_ROUNDS * seconds < self._seconds:
            return []
        return [Round(trials=trials, interleaved=False, interpreters=[0, 1], seconds=seconds)]

    def run(self, first: list[Round], after_round: Callable[[Round, bool], None]) -> None:
        """`after_round` is also told whether another round must follow, whatever the time.

        A candidate that fails is left out. A baseline that fails raises ArmFailed.
        """
        screening = self._screening
        deadline, self._reused = screening.launcher.clock() + self._seconds, len(first)
        while len(self.measured) > 1:
            arms = [varied(screening.baseline, candidate.changes) for candidate in self.measured]
            rounds = Rounds(screening.subject, arms, CompareOptions(), screening.launcher, deadline)
            rounds.done, rounds.needs_more, rounds.is_clear = list(first), self._needs_more, self._is_clear
            try:
                for each in first:
                    after_round(each, True)
                rounds.run(partial(self._tell, after_round, rounds), may_end_early=False)
                self.rounds = rounds.done
                return
            except ArmFailed as failed:
                if failed.spec.number == 0:
                    raise
                self.failures.append((self.measured.pop(failed.spec.number), failed))

    def proofs(self, judge: Judge) -> list[Proof]:
        """One for each that was measured, the baseline first."""
        if not self.rounds:
            return []
        whole = self.whole_rounds(self.rounds)
        ratios = zip(
            [Ratio(0), *ratios_of(self.rounds, FEWEST_ROUNDS)], [Ratio(0), *self._job_ratios(whole)], strict=True
        )
        arms = list(zip(*(each.trials for each in self.rounds), strict=True))
        proofs = []
        for candidate, (step, job), result, trials in zip(
            self.measured, ratios, results_of(self.rounds), arms, strict=True
        ):
            numerics, losses = candidate.numerics, None
            ours, theirs = _rehearsals(arms[0]), _rehearsals(trials)
            if theirs and candidate.picks and numerics.level != CHANGED:
                for reference, rehearsed in zip(ours, theirs, strict=True):
                    numerics = judge.through_the_job(numerics, reference, rehearsed)
                losses = None if numerics.level == "exact" else check_losses(ours, theirs, numerics.level or "close")
            step_change, job_change = (ratio.change(FINAL_RISK, _NO_MARGIN) for ratio in (step, job))
            costs = mean_costs([costs_in(trial) for trial in trials[-len(whole) :]])
            proofs.append(Proof(candidate, step_change, job_change, result, costs, numerics, losses))
        return proofs

    def whole_rounds(self, rounds: Sequence[Round]) -> Sequence[Round]:
        """Those that show the whole job. A check slowed the first steps of the search's round, so it left them out."""
        fresh = rounds[self._reused :]
        for each in fresh if self._reused else ():
            for searched, trial in zip(rounds[0].trials, each.trials, strict=True):
                unseen = costs_in(trial).once - costs_in(searched).once
                if unseen > _MOST_UNSEEN_SHARE * self._job_seconds(trial, each):
                    return fresh
        return rounds

    def _tell(self, after_round: Callable[[Round, bool], None], rounds: Rounds, latest: Round) -> None:
        after_round(latest, self._needs_more(rounds.done))

    def _needs_more(self, rounds: Sequence[Round]) -> bool:
        """Two rounds make so wide an interval that a little noise hides any gain, and the tuning would be lost."""
        rounds = self.whole_rounds(rounds)
        if not FEWEST_ROUNDS <= len(rounds) < _MOST_ROUNDS_PAST_THE_BUDGET:
            return len(rounds) < FEWEST_ROUNDS
        is_promising = all(self._job_ratios([each])[0].log > math.log(_PROMISING) for each in rounds)
        return is_promising and self._job_ratios(rounds)[0].change(FINAL_RISK, _NO_MARGIN).verdict != "faster"

    def _job_seconds(self, trial: Trial, its_round: Round) -> float:
        samples = self._screening.job_steps * (its_round.trials[0].batch_size or 1)
        return job_seconds(costs_in(trial), samples / (trial.batch_size or 1))

    def _job_ratios(self, rounds: Sequence[Round]) -> list[Ratio]:
        first, *others = (
            [self._job_seconds(trial, rounds[0]) for trial in trials]
            for trials in zip(*(each.trials for each in rounds), strict=True)
        )
        return [paired_ratio(first, seconds, FEWEST_ROUNDS) for seconds in others]

    def _is_clear(self, rounds: Sequence[Round]) -> bool:
        """It goes by the interval's width. Rounds that are cheap are never fewer than five, which may agree by luck."""
        rounds = self.whole_rounds(rounds)
        is_dear = _WANTED_ROUNDS * rounds[-1].seconds > self._seconds
        if len(rounds) < (MIN_ROUNDS if is_dear else _WANTED_ROUNDS):
            return False
        return all(
            (ratio.half_width(FINAL_RISK) or math.ulp(0)) < max(_NARROW, _NARROW_SHARE * abs(ratio.log))
            for ratio in self._job_ratios(rounds)
        )


def _rehearsals(trials: Sequence[Trial]) -> list[Rehearsed]:
    return [rehearsed for trial in trials if (rehearsed := rehearsed_in(trial))]
