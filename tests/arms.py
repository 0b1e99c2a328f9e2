"""Arms whose speed is decided by the test, so that no result depends on how busy the machine is."""

import math
from statistics import fmean
from types import SimpleNamespace

import msgspec
from fakes import Clock

from stepwatch.experiments.jobs import OUT_OF_TIME
from stepwatch.experiments.running_arm import ArmFailed, Launcher, RunningArm
from stepwatch.records.environment import host_environment
from stepwatch.records.fingerprint import Fingerprint
from stepwatch.records.job import JobCosts, JobLength, Rehearsed
from stepwatch.records.messages import Failure
from stepwatch.records.survey import Survey
from stepwatch.records.trials import Measurement, Timing, Warmed, Window

SAMPLES = 8


class FakeLauncher(Launcher):
    """Starts no process. `behave(spec)` gives an arm's traits, and its clock moves by what the arms say they take.

    The traits are `step` (seconds, or a function of the step's number), `start` (seconds), `length` (steps), `share`
    (of a device), `core_wait` (a share too), `failure`, and any field of `Warmed`. In a rehearsal, `costs` and
    `rehearsed` hold fields of those.
    """

    def __init__(self, behave):
        super().__init__(SimpleNamespace(start_seconds=0, make_ready=lambda *_, **__: False), timeout=900)
        self.clock, self.behave = Clock(), behave
        self.started = []
        self.most_at_once = 0

    def start(self, spec, seat, deadline=math.inf):
        assert seat not in [arm.seat for arm in self.running]
        self.started.append(spec)
        arm = FakeArm(self, spec, seat, deadline, **self.behave(spec))
        self.running.append(arm)
        self.most_at_once = max(self.most_at_once, len(self.running))
        self.note_rendezvous(arm.warmed)
        return arm


class FakeArm:
    def __init__(
        self, launcher, spec, seat, deadline, step, start=1.0, length=math.inf, share=0, failure=None, **facts
    ):
        self.costs, self.rehearsed = facts.pop("costs", {}), facts.pop("rehearsed", {})
        self.core_wait = facts.pop("core_wait", None)
        self.launcher, self.spec, self.seat, self.start_seconds = launcher, spec, seat, start
        self.step = step if callable(step) else lambda _: step
        self.length, self.share, self.taken, self.timed = length, share, 0, []
        if share + sum(arm.share for arm in launcher.running) > 1:
            failure = Failure("out_of_memory", "Out of memory.")
        if failure:
            raise ArmFailed(spec, failure, beside_others=bool(launcher.running))
        self.spend(start, deadline)
        self.take((spec.check.steps if spec.check else 1) + (spec.schedule.warmup_steps or 0), deadline)
        survey = Survey(environment=host_environment(), available=set(), operators=set(), chosen=set(), rounding=2**-23)
        usual = {"device_share": share or None, "survey": survey, "sources": {}}
        usual["fingerprint"] = Fingerprint(digest="same", batches="same", draws_random_numbers=False)
        usual["asynchronous"] = "lead_in" in facts
        self.warmed = Warmed(step_seconds=self.step(0), batch_size=SAMPLES, device="cpu", **usual | facts)
        self.take(int(self.warmed.asynchronous), deadline)

    def spend(self, seconds, deadline):
        if self.launcher.clock() + seconds > deadline:
            self.launcher.clock.now = deadline
            self.close()
            raise ArmFailed(self.spec, OUT_OF_TIME)
        self.launcher.clock.advance(seconds)

    def take(self, steps, deadline):
        if self.taken + steps > self.length:
            self.close()
            raise ArmFailed(self.spec, Failure("usage", "Too short."), steps=self.length)
        seconds = [self.step(self.taken + number) for number in range(steps)]
        self.taken += steps
        self.spend(sum(seconds), deadline)
        return seconds

    def run(self, turn, deadline=math.inf):
        assert self in self.launcher.running
        self.take(turn.untimed + self.warmed.lead_in, deadline)
        steps = turn.steps
        if self.spec.rehearsal is not None and self.length - self.taken + len(self.timed) >= 2:  # It ends by itself.
            steps = max(0, min(steps, self.length - self.taken, self.spec.rehearsal.steps - self.taken))
        self.timed += (seconds := self.take(steps, deadline))
        return self.window(seconds)

    def window(self, seconds):
        return Window(
            seconds=sum(seconds), step_seconds=seconds, samples=len(seconds) * (self.spec.batch_size or SAMPLES)
        )

    def finish(self):
        self.close()
        timing = Timing(
            window=self.window(self.timed), first_step_seconds=1, warmup_steps=1, warmup_seconds=1, settled=True
        )
        timing.core_wait_share = self.core_wait
        facts = {"model_class": "Fake", "parameters": 1, "samples_per_batch": SAMPLES}
        facts["compile_seconds"] = self.warmed.compile_seconds
        if self.spec.rehearsal is not None:
            step, once = fmean(self.timed), self.warmed.compile_seconds or 0.0
            costs = JobCosts(**{"once": once, "first_epoch_step": step, "step": step} | self.costs)
            ended = JobLength(steps=self.taken, source="as it ended") if self.taken == self.length else None
            usual = {"costs": costs, "steps": self.taken, "boundaries": 2, "length": ended}
            facts["rehearsed"] = Rehearsed(**usual | self.rehearsed)
        return [Measurement(environment=host_environment(), timing=timing, **facts)]

    def close(self):
        if self in self.launcher.running:
            self.launcher.running.remove(self)


def set_step_seconds(monkeypatch, seconds_of):
    """Real processes compute and count as usual, but each step is reported to have taken `seconds_of(spec)`."""
    start, run, finish = RunningArm.__init__, RunningArm.run, RunningArm.finish

    def start_retimed(arm, *arguments, **keywords):
        start(arm, *arguments, **keywords)
        arm.warmed.step_seconds = seconds_of(arm.spec)  # Turns are sized by it.

    def retimed(arm, window):
        steps = [seconds_of(arm.spec)] * len(window.step_seconds)
        return msgspec.structs.replace(window, seconds=sum(steps), step_seconds=steps)

    def finish_retimed(arm):
        measurements = finish(arm)
        for measurement in measurements:
            measurement.timing.window = retimed(arm, measurement.timing.window)
            measurement.compile_seconds = None
            if (rehearsed := measurement.rehearsed) is not None:
                step = seconds_of(arm.spec)
                rehearsed.costs = JobCosts(first_epoch_step=step, step=step, epoch_steps=rehearsed.costs.epoch_steps)
        return measurements

    monkeypatch.setattr(RunningArm, "__init__", start_retimed)
    monkeypatch.setattr(RunningArm, "run", lambda arm, *arguments: retimed(arm, run(arm, *arguments)))
    monkeypatch.setattr(RunningArm, "finish", finish_retimed)
