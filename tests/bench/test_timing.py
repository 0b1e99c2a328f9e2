"""Warm-up and timing on a clock that the test moves."""

import itertools
import random

import pytest
from fakes import Clock, fake_accelerator

from stepwatch.analysis.bench import result_of, with_utilisation
from stepwatch.analysis.compare import results_of
from stepwatch.analysis.intervals import nearest_rank, rate_interval
from stepwatch.experiments.pacing import single_turn
from stepwatch.measure.counting import Count
from stepwatch.measure.device import Device
from stepwatch.measure.recorder import Recorder
from stepwatch.records.compare import Round
from stepwatch.records.environment import host_environment
from stepwatch.records.flops import Peak
from stepwatch.records.trials import Measurement, Schedule, Timing, Trial, Warmed, Window
from stepwatch.worker import timing as windows
from stepwatch.worker.timing import CoreWait, Timer


class ScriptedStep:
    """Takes the given times in turn: half in forward, and a quarter each in backward and the optimizer."""

    def __init__(self, spend, seconds):
        self.spend, self.seconds = spend, iter(seconds)

    def __call__(self, batches):
        seconds = next(self.seconds)
        for phase, share in (("forward", 0.5), ("backward", 0.25), ("optimizer", 0.25)):
            self.spend(seconds * share)
            self.lap(phase)


def drive(wanted, timer, step, sizes=None):
    step.lap = timer.recorder.lap
    try:
        while next(wanted) is None:
            step([None])
            timer.recorder.end_step(Count(8 if sizes is None else next(sizes)))
    except StopIteration as end:
        return end.value


def timed(seconds, sizes=(8,), **schedule):
    """As `bench` does: a warm-up, and one turn."""
    clock, schedule, period, sizes = Clock(), Schedule(**schedule), len(sizes), itertools.cycle(sizes)
    timer, step = Timer(Recorder(Device(clock)), period=period), ScriptedStep(clock.advance, seconds)
    warm = [each.seconds for each in drive(timer.warm_up(schedule), timer, step, sizes)]
    usual = {"batch_size": 8, "asynchronous": False, "device": "cpu", "device_share": None, "sources": {}}
    warmed = Warmed(step_seconds=windows.typical_seconds(warm, period) if warm else 0, period=period, **usual)
    steps = drive(timer.run(range(single_turn(warmed, schedule, detail=False).steps), "timing"), timer, step, sizes)
    return windows.timing_of(warm, windows.window_of(steps), period, schedule, 0, None)


def trial_of(*timings, **figures):
    measurements = [
        Measurement(
            environment=host_environment(), model_class="M", parameters=1, samples_per_batch=8, timing=timing, **figures
        )
        for timing in timings
    ]
    return Trial(
        workload="w",
        mode="train",
        batch_size_asked=8,
        batch_size=8,
        ranks=len(timings),
        wall_seconds=1,
        measurements=measurements,
    )


def timing_of(step_seconds, samples):
    window = Window(seconds=sum(step_seconds), step_seconds=step_seconds, samples=samples)
    return Timing(window=window, first_step_seconds=1, warmup_steps=1, warmup_seconds=1, settled=True)


def test_start_up_stands_apart():
    result = result_of([trial_of(timed(itertools.chain([79, 0.6, 0.115], itertools.repeat(0.1))))])
    assert (result.step_time_ms, result.samples_per_sec, result.first_step_sec) == pytest.approx((100, 80, 79))
    assert (result.forward_ms, result.backward_ms, result.optimizer_ms) == pytest.approx((50, 25, 25))
    assert result.steady and result.steps == 10
    assert result.samples_per_sec_low is None


@pytest.mark.parametrize("factor", [0.93, 1.06])
def test_a_series_that_never_settles_is_flagged(factor):
    result = result_of([trial_of(timed((factor**step for step in itertools.count()), steps=20))])
    assert result.steady is False and "Not steady" in result.notes[0]


def test_a_fixed_warm_up_that_is_too_short_is_flagged():
    assert not timed(itertools.chain([5, 3], itertools.repeat(0.1)), warmup_steps=1, steps=10).settled
    assert timed(itertools.chain([5, 3], itertools.repeat(0.1)), warmup_steps=2, steps=10).settled


def test_noise_alone_is_rarely_flagged():
    generator = random.Random(0)
    noisy = (0.02 * generator.lognormvariate(0, 0.1) for _ in itertools.count())
    timings = [timed(noisy) for _ in range(200)]
    assert sum(not timing.settled or timing.drift is not None for timing in timings) <= 2


def test_a_periodic_cost_counts_as_time():
    result = result_of([trial_of(timed(itertools.cycle([0.01] * 9 + [0.11]), steps=100))])
    assert (result.step_time_ms, result.step_time_median_ms, result.step_time_p95_ms) == pytest.approx((20, 10, 110))
    assert result.steady


def test_batches_of_other_sizes_are_timed_in_whole_rounds():
    timing = timed(itertools.cycle([1, 1, 0.5]), sizes=(4, 4, 2))
    assert timing.window.samples / timing.window.seconds == pytest.approx(4)
    assert len(timing.window.step_seconds) % 3 == 0 and timing.settled


def test_one_step_and_no_warm_up():
    timing = timed([2.0], warmup_steps=0, steps=1)
    assert (timing.window.seconds, timing.first_step_seconds) == (2, 2)


def test_queued_work_is_not_billed_and_no_step_syncs():
    device, api = fake_accelerator()
    api.queue(0.2)
    timer = Timer(Recorder(device))
    window = windows.window_of(drive(timer.run(range(100), "timing"), timer, ScriptedStep(api.queue, [0.05] * 100)))
    assert window.step_seconds == pytest.approx([0.05] * 100)
    assert window.phase_seconds == pytest.approx({"forward": 2.5, "backward": 1.25, "optimizer": 1.25})
    assert api.syncs == 2


@pytest.mark.parametrize(("host", "queued", "syncs"), [(2, 4, False), (4, 2, False), (2, 4, True)])
def test_after_one_untimed_step_a_single_step_takes_what_it_does_in_a_long_loop(host, queued, syncs):
    device, api = fake_accelerator()

    def step(batches):
        api.clock.advance(host)
        api.queue(queued)
        if syncs:
            device.synchronize()

    timer = Timer(Recorder(device))
    [timed] = drive(timer.run(range(1), "timing", untimed=1), timer, step)
    assert timed.seconds == pytest.approx(host + queued if syncs else max(host, queued))


def test_a_device_without_timed_events_is_not_billed_for_untimed_steps():
    device, api = fake_accelerator(metal=True)
    timer = Timer(Recorder(device))
    steps = drive(timer.run(range(2), "timing", untimed=3), timer, ScriptedStep(api.queue, [1] * 5))
    assert sum(step.seconds for step in steps) == pytest.approx(2)


def test_warm_up_outlasts_a_falling_loss_scale():
    class Overflowing:
        skipped = updates = 0

        def __call__(self, batches):
            overflows = self.skipped < 12
            self.skipped, self.updates = self.skipped + overflows, self.updates + (not overflows)
            clock.advance(0.5 if overflows else 1)

    clock = Clock()
    step = Overflowing()
    timer = Timer(Recorder(Device(clock)), skipped=lambda: step.skipped)
    assert drive(timer.warm_up(Schedule()), timer, step)[-1].seconds == 1


def test_a_running_rate_is_reported():
    clock, reports = Clock(), []
    timer = Timer(Recorder(Device(clock)), lambda stage, **figures: reports.append(figures))
    drive(timer.run(range(9), "timing"), timer, ScriptedStep(clock.advance, itertools.repeat(0.1)))
    assert [(report["done"], round(report["samples_per_sec"])) for report in reports[1:]] == [(3, 80), (6, 80), (9, 80)]


def test_repeats_pool_samples_over_seconds():
    result = result_of([trial_of(timing_of([1.0], 8)), trial_of(timing_of([3.0], 8))])
    assert result.samples_per_sec == 4


def test_ranks_add_their_own_counts():
    result = result_of(
        [trial_of(timing_of([1.0], 8), timing_of([0.9], 4))], [trial_of(timing_of([1.0], 8), flops_per_step=10)]
    )
    assert (result.samples_per_sec, result.scaling_efficiency, result.flops_per_sec) == (12, 0.75, 20)


def test_utilisation_is_never_over_100_percent():
    result = result_of([trial_of(timing_of([0.5], 8), flops_per_step=100)])
    assert with_utilisation(result, Peak(800, "datasheet")).utilisation == 0.25
    assert with_utilisation(result, Peak(100, "measured")).utilisation is None
    assert with_utilisation(result, None).utilisation is None


@pytest.mark.parametrize("repeats", [2, 3, 8])
def test_the_interval_covers_the_truth_95_percent_of_the_time(repeats):
    generator, covered = random.Random(repeats), 0
    for _ in range(2000):
        rates = [100 * generator.lognormvariate(0, 0.05) for _ in range(repeats)]
        low, high = rate_interval(sum(rates) / repeats, rates)
        covered += low <= 100 <= high
    assert 0.935 < covered / 2000 < 0.965


def test_nearest_rank():
    assert [nearest_rank(range(1, count + 1), 0.95) for count in (1, 5, 20, 100)] == [1, 5, 19, 95]


def test_waiting_for_a_core_is_measured_and_noted(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/schedstat").write_text("100 100 1\n")
    wait = CoreWait(tmp_path)
    assert wait.share() is None
    (tmp_path / "7/schedstat").write_text("400 200 9\n")
    timing = timing_of([1.0], 8)
    timing.core_wait_share = wait.share()
    assert timing.core_wait_share == 0.25
    assert "waited for a core" in result_of([trial_of(timing)]).notes[0]


@pytest.mark.parametrize(("share", "alone", "in_turns"), [(0.05, False, False), (0.17, True, False), (0.4, True, True)])
def test_the_waiting_that_turns_cause_is_not_a_busy_machine(share, alone, in_turns):
    timing = timing_of([1.0], 8)
    timing.core_wait_share = share
    for interleaved, is_noted in [(False, alone), (True, in_turns)]:
        only = Round(trials=[trial_of(timing)], interleaved=interleaved, interpreters=[0], seconds=1)
        assert bool(results_of([only])[0].notes) == is_noted
