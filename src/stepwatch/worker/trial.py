"""The job behind a timed row of `bench`: build, warm up, time, then count."""

import dataclasses
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch._dynamo.utils import calculate_time_spent

from stepwatch.engine.inference import InferenceStep
from stepwatch.engine.placement import device_for
from stepwatch.engine.ranks import current_ranks, join_ranks
from stepwatch.engine.step import Step
from stepwatch.engine.switches import global_switches
from stepwatch.engine.workload import Workload
from stepwatch.measure.device import Device
from stepwatch.measure.nests import map_tensors
from stepwatch.records.trials import Measurement, Timing, TrialOrder, Window
from stepwatch.worker.building import build, describe, note_uncounted, record_forward
from stepwatch.worker.channel import Channel
from stepwatch.worker.feeding import Held, LoaderFeed, hold_batches
from stepwatch.worker.timing import MIN_TIMED_STEPS, Timer
from stepwatch.worker.work import count_step, find_peak
from stepwatch.workloads.order import Built


def measure(order: TrialOrder, channel: Channel) -> Measurement:
    with global_switches(order.settings):
        return _Trial(order, channel).run()


class _Trial:
    def __init__(self, order: TrialOrder, channel: Channel) -> None:
        self.order, self.channel = order, channel
        self.trains = order.mode == "train"
        self.per_step = order.settings.accumulate if self.trains else 1

    def run(self) -> Measurement:
        order = self.order
        self.channel.progress("building")
        own_device = join_ranks(order.settings, order.rendezvous, order.rank, order.ranks)
        host_baseline, started = Device().memory(), time.perf_counter()
        built = build(order)
        build_seconds = time.perf_counter() - started
        device = self._take(own_device or device_for(built.workload.model, order.settings))
        started = time.perf_counter()
        step = self._step(built.workload, device)
        set_up_seconds = time.perf_counter() - started
        held = hold_batches(built.workload, step.placement)

        timer = Timer(step, device, self.channel.progress, current_ranks().share)
        timing, compile_seconds, recompiled = self._time(timer, held, set_up_seconds)
        result = describe(built, device, held.counts[0].samples)
        result.timing, result.build_seconds, result.compile_seconds = timing, build_seconds, compile_seconds
        result.peak_memory_bytes = device.peak_memory()
        result.baseline_memory_bytes = None if device.asynchronous else host_baseline
        result.optimizer = type(step.optimizer).__name__ if self.trains else None
        if recompiled:
            result.notes.append("torch.compile was still compiling during the timed steps, which are too slow for it.")
        if held.shapes_differ:
            result.notes.append(f"Batches differ in shape; the figures are for the first {len(held.batches)}.")
        if self.trains and step.saw_nonfinite():
            result.notes.append("The loss became NaN or infinite. Arithmetic on such values can run at another speed.")
        if order.with_loader and not built.generated:
            result.loader = self._time_loader(timer, built.workload, device, result.notes)
        if order.ranks == 1:
            # Counting needs memory and time of its own. If it dies, the manager keeps what is sent here.
            self.channel.send("progress", {"stage": "counting FLOPs", "measured": result})
            self._count(result, built, step, held, device)
        current_ranks().gather(None)  # Leave together, or the others would lose their connection to this one.
        return result

    def _take(self, device: Device) -> Device:
        device.make_current()
        if self.order.device_memory_limit is not None:
            device.limit_memory(self.order.device_memory_limit)
        return device

    def _step(self, workload: Workload, device: Device) -> Any:
        if not self.trains:
            return InferenceStep(workload, self.order.settings, device)
        if workload.scheduler is not None:
            workload = dataclasses.replace(workload, scheduler=_endless(workload.scheduler))
        return Step(workload, self.order.settings, device)

    def _time(self, timer: Timer, held: Held, set_up_seconds: float) -> tuple[Timing, float | None, bool]:
        """The timing, the seconds spent compiling, and whether any of those fell among the timed steps."""
        compiled_by: list[float] = []
        timing = timer.time(
            held.feeds(self.per_step),
            len(held.batches) if held.shapes_differ else 1,
            self.order.schedule,
            after_warm_up=lambda: compiled_by.append(_dynamo_seconds()),
        )
        compile_seconds: float | None = _dynamo_seconds() or None
        if self.order.settings.torchscript or self.order.settings.aot_autograd:
            # These keep no account of their own, and go on optimising through the first steps.
            excess = timing.warmup_seconds - timing.warmup_steps * fmean(timing.window.step_seconds)
            compile_seconds = set_up_seconds + max(0.0, excess)
        return timing, compile_seconds, _dynamo_seconds() > compiled_by[0]

    def _time_loader(self, timer: Timer, workload: Workload, device: Device, notes: list[str]) -> Window | None:
        feed = LoaderFeed(workload, self.per_step)
        timer.window(feed.take(max(2, feed.burst)), "starting the loader")
        seconds, steps = self.order.schedule.seconds, self.order.schedule.steps
        feeds = feed.take(steps) if steps else feed.take_for(seconds, device.clock, current_ranks().share)
        window = timer.window(feeds, "timing the loader", steps=steps)
        if len(window.step_seconds) >= (steps or MIN_TIMED_STEPS):
            return window
        notes.append("The batches ran out before the loader could be timed. Give a DataLoader, not a spent iterator.")
        return None

    def _count(self, result: Measurement, built: Built, step: Any, held: Held, device: Device) -> None:
        started = time.perf_counter()
        workload, placement = built.workload, step.placement
        if self.trains:  # Make room.
            step.optimizer.zero_grad()
            getattr(step.optimizer, "state", {}).clear()
        if self.order.repeat == 0 or held.shapes_differ:
            batches = held.batches if held.shapes_differ else held.batches[:1]
            counts = [count_step(workload, placement, batch, train=self.trains) for batch in batches]
            result.flops_per_step = fmean(count.total for count in counts) * self.per_step
            note_uncounted(result, counts[0])
            if not self.trains and built.generated:  # At batch 1, as published: some work is done once a batch.
                one = map_tensors(lambda tensor: tensor[:1], batches[0])
                record_forward(result, count_step(workload, placement, one, train=False), 1)
            elif not self.trains:
                record_forward(result, counts[0], held.counts[0].samples)
        result.counting_seconds = time.perf_counter() - started
        if self.order.find_peak:
            result.peak = find_peak(device, placement.arithmetic, any(result.tf32.values()))


def _dynamo_seconds() -> float:
    return calculate_time_spent().get("total_wall_time", 0.0)


def _endless(make_scheduler: Callable[[torch.optim.Optimizer], Any]) -> Callable[[torch.optim.Optimizer], Any]:
    """A schedule of fixed length, such as OneCycleLR, raises at its end; a benchmark may run more steps than that."""

    def make(optimizer: torch.optim.Optimizer) -> Any:
        scheduler = make_scheduler(optimizer)
        if isinstance(getattr(scheduler, "total_steps", None), int):
            advance = scheduler.step
            scheduler.step = lambda: advance() if scheduler.last_epoch < scheduler.total_steps - 1 else None
        return scheduler

    return make
