"""The time that a tuning has, and telling the user as soon as that will not do."""

import math
from collections.abc import Callable

from stepwatch.records.tune import DEFAULT_BUDGET_SECONDS

_TRIALS_IN_A_CHOSEN_BUDGET, _TRIALS_AFTER_A_SETBACK = 8, 14
_TOLERANCE = 1.1


class Budget:
    def __init__(
        self, asked: float | None, started: float, clock: Callable[[], float], say: Callable[[str], None]
    ) -> None:
        self.seconds = asked or DEFAULT_BUDGET_SECONDS
        self.needed: float | None = None
        """What the user was told that it takes, if that is more."""
        self._expected_end, self._afterwards = math.inf, 0.0
        self._is_given, self._started, self._clock, self._say = asked is not None, started, clock, say

    @property
    def left(self) -> float:
        return self._started + self.seconds - self._clock()

    @property
    def expected_left(self) -> float:
        latest = self._started + max(self.seconds, self.needed or 0)
        now = self._clock()
        return max(1.0, min(latest, max(now, self._expected_end) + self._afterwards) - now)

    def expect(self, seconds: float, afterwards: float = 0.0) -> None:
        """For the progress line: the work in hand takes that long, and however late it ends, more comes afterwards."""
        self._expected_end, self._afterwards = self._clock() + seconds, afterwards

    def fit_to(self, start_seconds: float, trial_seconds: float) -> None:
        """Choose the budget, unless the user has."""
        if not self._is_given:
            self.seconds = max(self.seconds, _rounded_up(_TRIALS_IN_A_CHOSEN_BUDGET * trial_seconds))
            self._say(
                f"One start takes {start_seconds:.1f} s, so the budget is {self.seconds:g} s. --budget sets another."
            )

    def allow_for_setback(self, trial_seconds: float) -> None:
        """A budget of our own choosing was for a first bundle that works."""
        if not self._is_given and (seconds := _rounded_up(_TRIALS_AFTER_A_SETBACK * trial_seconds)) > self.seconds:
            self.seconds = seconds
            self._say(f"Its options have to be tried apart, so the budget is now {seconds:g} s.")

    def need(self, seconds: float) -> None:
        """At least this much longer is needed for any proven result."""
        total = self._clock() - self._started + seconds
        if total > _TOLERANCE * max(self.seconds, self.needed or 0):
            self.needed = _rounded_up(total)
            self._say(
                f"A budget of {self.seconds:g} s is too small: a candidate and its proof need about {self.needed:g} s."
                " Going on with that. Ctrl-C stops, and --resume goes on from there."
            )


def _rounded_up(seconds: float) -> float:
    return 5.0 * math.ceil(seconds / 5)
