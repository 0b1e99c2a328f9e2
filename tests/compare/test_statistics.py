"""The interval and the stopping rule, on simulated machines whose truth is known."""

import math

import numpy as np
import pytest
from scipy import stats

from stepwatch.analysis.compare import _phase_changes
from stepwatch.analysis.intervals import (
    EARLY_RISK,
    FINAL_RISK,
    LOOKS,
    Ratio,
    gate_of,
    may_stop,
    paired_ratio,
    rounds_to_decide,
    verdict_of,
)
from stepwatch.experiments.pacing import set_pace
from stepwatch.records.compare import Change, CompareOptions
from stepwatch.records.trials import Warmed, Window

RUNS, ROUNDS, STEPS = 1000, 30, 10


def drift(rng, shape):
    """The machine slows by up to a half over the comparison, and wanders."""
    count = math.prod(shape)
    return (np.linspace(1, 1.5, count) * np.exp(np.cumsum(rng.normal(0, 0.01, count)))).reshape(shape)


def bursts(rng, shape):
    is_busy = np.convolve(rng.random(math.prod(shape)) < 0.02, np.ones(7), "same") > 0
    return np.where(is_busy, 2.5, 1).reshape(shape)


def heavy_tails(rng, shape):
    return 1 + 0.2 * rng.pareto(2.1, shape)


def steady(rng, shape):
    return np.ones(shape)


def simulate(rng, machine, slower, process_bias=0.0):
    """Each round's cost for A and for B, whose steps alternate in random order on one timeline."""
    timeline = machine(rng, (ROUNDS, STEPS, 2)) * rng.lognormal(0, 0.03, (ROUNDS, STEPS, 2))
    costs = rng.permuted(timeline, axis=2).mean(axis=1) * rng.lognormal(0, process_bias, (ROUNDS, 2))
    return list(costs[:, 0]), list(costs[:, 1] * slower)


def decide(a, others):
    """As a comparison does: end at the first look that allows it, or when the rounds run out."""
    for rounds in (look for look in LOOKS if look <= ROUNDS):
        ratios = [paired_ratio(a[:rounds], b[:rounds]) for b in others]
        if may_stop(ratios, rounds, margin=2):
            return [ratio.change(EARLY_RISK / len(others), 2) for ratio in ratios]
    return [paired_ratio(a, b).change(FINAL_RISK / len(others), 2) for b in others]


@pytest.mark.parametrize("slower", [1, 1.05])
@pytest.mark.parametrize(
    ("machine", "bias"), [(drift, 0), (bursts, 0), (steady, 0.05), (heavy_tails, 0), (bursts, 0.03)]
)
def test_the_interval_covers_the_truth(machine, bias, slower):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(RUNS):
        a, b = simulate(rng, machine, slower, bias)
        [change] = decide(a, [b])
        covered += change.speedup_low <= 1 / slower <= change.speedup_high
    assert stats.binom.ppf(0.02, RUNS, 0.95) <= covered


def test_several_arms_share_one_error_rate():
    rng, alarms = np.random.default_rng(1), 0
    for _ in range(RUNS // 2):
        a, *others = rng.lognormal(0, 0.05, (6, ROUNDS)).tolist()
        alarms += any(change.verdict in ("faster", "slower") for change in decide(a, others))
    assert alarms <= 0.05 * RUNS / 2


def test_a_rare_slow_step_counts_for_all_of_its_time():
    assert math.exp(paired_ratio([1] * 10, [1] * 9 + [11]).log) == pytest.approx(0.5)


def test_the_error_is_that_of_a_paired_t_test_for_small_noise():
    a, b = np.random.default_rng(2).lognormal(0, 0.001, (2, 12))
    expected = stats.ttest_rel(np.log(a), np.log(b)).confidence_interval(0.95)
    change = paired_ratio(list(a), list(b)).change(0.05, margin=2)
    assert (change.speedup_low, change.speedup_high) == pytest.approx(np.exp(expected), rel=1e-5)


def test_two_rounds_give_no_interval():
    change = paired_ratio([2, 2], [1, 1]).change(0.05, 2)
    assert (change.speedup, change.speedup_low, change.verdict) == (2, None, "undecided")


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.99, 1.01, "same"),
        (1.005, 1.015, "same"),
        (1.001, 1.2, "faster"),
        (0.8, 0.999, "slower"),
        (0.97, 1.01, "undecided"),
    ],
)
def test_verdicts(low, high, verdict):
    assert verdict_of(low, high, margin=2) == verdict


@pytest.mark.parametrize(
    ("low", "high", "gate"),
    [(0.8, 0.96, "tripped"), (0.8, 0.98, "undecided"), (0.975, 0.99, "passed"), (None, None, "undecided")],
)
def test_the_gate_needs_evidence(low, high, gate):
    assert gate_of([Change(speedup=0.9, speedup_low=low, speedup_high=high)], 3) == gate


def test_the_rounds_that_it_asks_for_do_decide():
    needed = rounds_to_decide(Ratio(math.log(1.03), 0.08 / math.sqrt(10), 9), FINAL_RISK, margin=2)
    rng = np.random.default_rng(3)
    costs = [(1.03 * rng.lognormal(0, 0.08, needed), np.ones(needed)) for _ in range(300)]
    decided = sum(paired_ratio(list(a), list(b)).change(FINAL_RISK, 2).verdict == "faster" for a, b in costs)
    assert 0.72 < decided / 300 < 0.95


@pytest.mark.parametrize(("step_seconds", "budget"), [(0.0001, 60), (0.003, 60), (0.04, 60), (0.3, 60), (0.04, -1)])
def test_a_process_is_timed_for_whole_tens_of_steps(step_seconds, budget):
    arms = [
        Warmed(step_seconds=each, batch_size=1, asynchronous=False, device="cpu", device_share=None, sources={})
        for each in (step_seconds, step_seconds / 2.2)
    ]
    pace = set_pace(arms, CompareOptions(), budget, 1)
    assert pace.steps[0] == pace.steps[1] and pace.steps[0] % 10 == 0
    assert sum(pace.turn(0, number, 0).steps for number in range(pace.turns)) == pace.steps[0]


def test_a_large_change_in_a_phase_is_clear_though_the_machine_drifts():
    def windows(forward):
        phases = [{"forward": forward * slow, "backward": 0.4 * slow} for slow in (1, 1.3, 0.9, 1.5, 1.1)]
        return [Window(seconds=sum(p.values()), step_seconds=[1], samples=8, phase_seconds=p) for p in phases]

    _, forward, backward, _ = _phase_changes(windows(0.6), windows(0.15), EARLY_RISK)
    assert (forward.change_low, forward.change_high, backward.change) == pytest.approx((-0.45, -0.45, 0))
