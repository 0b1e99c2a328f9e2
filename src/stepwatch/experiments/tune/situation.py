"""What is known of a candidate and its machine, from which each option judges whether it applies and what it gains."""

import math
from dataclasses import dataclass

from stepwatch.records.profile import ProfileSummary
from stepwatch.records.settings import Settings
from stepwatch.records.survey import Survey

UNKNOWN_GAIN, UNKNOWN_SHARE = 1.05, 0.2
"""Stand in for what the profile does not say. They are large enough to get an option tried."""


@dataclass(frozen=True)
class Situation:
    survey: Survey
    settings: Settings
    """The settings of the candidate that the option would be added to."""
    trains: bool
    batch_size: int | None
    """The batch size, or None where it is not ours to set."""
    waits_for_data: bool
    workers_needed: float
    """How many loader workers would, between them, load as fast as the candidate steps."""
    period: int = 1
    """Batches' shapes repeat after this many steps."""
    ranks: int = 1
    profile: ProfileSummary | None = None
    """Of the baseline. None where it could not be taken."""
    loading_share: float = 0.0
    """Of the candidate's step, the wait for data."""
    loading_cpu_share: float | None = None
    """Of the baseline's loading, the part that is work and not a wait for storage."""
    most_workers: int | None = None
    """That the rehearsal can time."""
    job_seconds: float = math.inf
    reads_data_again: bool = True
    """False for a job of one epoch in which no evaluation was seen. Nothing that is kept can then be used."""

    def gain_of(self, *kinds: str) -> float:
        """The likely speed-up from curing the profile's findings of these kinds; 1 if it has none."""
        findings = self.profile.findings if self.profile else []
        return max((each.gain or UNKNOWN_GAIN for each in findings if each.kind in kinds), default=1.0)

    def gain_by(self, setting: str) -> float:
        """The same for the findings that name this setting as their cure."""
        findings = self.profile.findings if self.profile else []
        cured = (each for each in findings if (each.setting or "").partition("=")[0] == setting)
        return max((each.gain or UNKNOWN_GAIN for each in cured), default=1.0)

    def phase_share(self, *phases: str) -> float:
        """The share of a step that these phases take."""
        return sum(self.profile.phase_share.get(phase) or 0.0 for phase in phases) if self.profile else UNKNOWN_SHARE

    def operator_share(self, *parts: str) -> float:
        """The share of a step that the operators take whose names have one of these parts."""
        if self.profile is None or not self.profile.operators:
            return UNKNOWN_SHARE
        named = (each for each in self.profile.operators if any(part in each.name for part in parts))
        return sum(each.time_share for each in named) * (1 - self.phase_share("data", "other"))

    def has(self, *facts: str) -> bool:
        kind = (self.survey.environment.device or "cpu").partition(":")[0]
        return {*self.survey.available, *self.survey.operators, kind}.issuperset(facts)

    @property
    def in_float32(self) -> bool:
        return self.settings.precision == "float32"

    @property
    def cores(self) -> int:
        """The cores that one rank has."""
        return max(1, (self.survey.environment.cpu_cores or 1) // self.ranks)

    @property
    def workers(self) -> int:
        own = self.survey.loader.workers if self.survey.loader else 0
        return own if self.settings.loader_workers is None else self.settings.loader_workers
