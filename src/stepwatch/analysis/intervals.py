"""Intervals over repeats. The unit of replication is the process: an interval over steps is too narrow."""

import math
from collections.abc import Sequence
from statistics import stdev

CONFIDENCE = 0.95


def rate_interval(estimate: float, rates: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Student's interval around `estimate`, from the spread of the log rates: noise multiplies a time."""
    if len(rates) < 2 or min(rates) <= 0:
        return None, None
    half_width = t_quantile((1 + CONFIDENCE) / 2, len(rates) - 1) * stdev(map(math.log, rates)) / math.sqrt(len(rates))
    return estimate * math.exp(-half_width), estimate * math.exp(half_width)


def t_quantile(probability: float, degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # Too slow to import for --help.

    return float(stdtrit(degrees_of_freedom, probability))


def nearest_rank(values: Sequence[float], share: float) -> float:
    """The smallest value that `share` of all are no larger than: always one that was seen."""
    return sorted(values)[max(0, math.ceil(share * len(values) - 1e-9) - 1)]
