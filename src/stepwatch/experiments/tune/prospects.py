"""What each option could still give, on top of a candidate."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from stepwatch.analysis.job import job_seconds
from stepwatch.experiments.tune.screening import Screened, Screening
from stepwatch.experiments.tune.search_space import Changes, Option
from stepwatch.experiments.tune.situation import Situation
from stepwatch.records.errors import UsageError

LEAST_GAIN = 1.02
_LEAST_WAIT = 0.02


class Base(Protocol):
    @property
    def trial(self) -> Screened: ...
    @property
    def gains(self) -> Mapping[Option, float | None]: ...
    @property
    def changes(self) -> dict[str, Any]: ...


class Prospects:
    def __init__(self, screening: Screening) -> None:
        self._screening = screening
        self.hopeless: dict[str, None] = {}
        """The names of options that applied, and were left out for their estimate."""

    def gain_alone(self, option: Option, base: Base) -> float:
        return option.gain(self._situation(base))

    def gain(self, option: Option, base: Base) -> float:
        """The likely speed-up. The step's own parts count for more once the wait for data is gone."""
        now = self._situation(base)
        gain = max(1.0, option.gain(now))
        if option.on_loader:  # The profile is of the baseline, whose loading may have been cured since.
            return min(gain, 1 / (1 - now.loading_share)) if base.changes and not option.spans_epochs else gain
        computing = 1 - now.loading_share if base.changes and base.trial.rehearsed else 1.0
        return 1 + (gain - 1) * computing / max(0.1, 1 - now.phase_share("data") * bool(now.profile))

    def values(self, option: Option, base: Base) -> list[Changes]:
        """The changes to try in turn. There are none if the option does not apply, or cannot matter."""
        screening = self._screening
        fixed = screening.survey.chosen | screening.baseline.settings.changes().keys()
        values = [
            each for each in option.values(self._situation(base)) if fixed.isdisjoint(each) and self._can_take(each)
        ]
        if values and option.stage != "memory" and self.gain(option, base) < LEAST_GAIN:
            self.hopeless[option.name] = None
            return []
        return values

    def _can_take(self, changes: Changes) -> bool:
        try:
            self._screening.subject.varied(self._screening.baseline, changes)
        except UsageError:
            return False
        return True

    def _situation(self, base: Base) -> Situation:
        screening, survey, first = self._screening, self._screening.survey, self._screening.first
        subject, baseline, rehearsed = screening.subject, screening.baseline, base.trial.rehearsed
        if base.trial.loading_share is not None and rehearsed is not None:
            share = min(base.trial.loading_share, 0.99)
            needed = (rehearsed.loader_workers or share) / (
                1 - share
            )  # Workers are busy all through a step that waits.
        else:
            step_gain = math.prod(gain or 1 for each, gain in base.gains.items() if not each.on_loader)
            computing = max(survey.computing_seconds, first.step_seconds / 100) / step_gain
            needed = survey.loading_seconds * max(1, subject.loader_workers()) / computing
            share = min(0.99, survey.loading_seconds / (survey.loading_seconds + computing))
        looked, profile = screening.looked.rehearsed, screening.evidence.profile
        is_one_epoch = screening.job_steps <= (screening.looked.costs.epoch_steps or 0)
        evaluates = profile is None or profile.time is None or bool(profile.time.evaluation_sec)
        return Situation(
            survey,
            subject.varied(baseline, base.changes).settings,
            trains=baseline.mode == "train",
            batch_size=first.batch_size,
            waits_for_data=subject.waits_for_data or share > _LEAST_WAIT,
            workers_needed=needed,
            period=first.period,
            ranks=first.ranks,
            profile=profile,
            loading_share=share,
            loading_cpu_share=looked.loading_cpu_share if looked else None,
            most_workers=baseline.rehearsal.workers if baseline.rehearsal else None,
            job_seconds=job_seconds(base.trial.costs, screening.job_steps),
            reads_data_again=evaluates or not is_one_epoch,
        )
