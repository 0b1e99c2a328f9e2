"""The job that runs a workload as a trial, and then adds what only `bench` asks for."""

import dataclasses
import time
from functools import partial
from statistics import fmean

from stepwatch import workloads
from stepwatch.engine.distributed.ranks import current_ranks
from stepwatch.measure.determinism import remove_dropout
from stepwatch.measure.device import find_device
from stepwatch.measure.pytree import map_tensors
from stepwatch.records.trials import ArmSpec, Measurement
from stepwatch.records.workloads import batch_size_unreachable
from stepwatch.sandbox.trial import note_first_step
from stepwatch.transforms import applied
from stepwatch.worker.batch_source import BatchesRanOut
from stepwatch.worker.channel import Channel
from stepwatch.worker.flops import count_step, find_peak, note_uncounted, record_forward
from stepwatch.worker.revision_imports import enter
from stepwatch.worker.trial import run_trial
from stepwatch.worker.workload_runner import WorkloadRunner


def run(spec: ArmSpec, channel: Channel) -> Measurement:
    if spec.checkout is not None:
        spec = with_batch_size(dataclasses.replace(spec, name=enter(spec.checkout, spec.name)))
    if spec.check is not None and spec.check.without_dropout:
        remove_dropout()
    with applied(spec.settings):
        runner = WorkloadRunner(spec, channel)
        note_first_step()
        result = runner.drive(run_trial(runner))
        if spec.times_loader_too and not runner.built.generated:
            try:
                result.loader = runner.drive(runner.time_loader())
            except BatchesRanOut as error:
                result.notes.append(str(error))
        if spec.counts_flops:
            # Counting needs memory and time of its own. If it dies, the manager keeps what is sent here.
            channel.progress("counting FLOPs", measured=result)
            _count_flops(runner, result)
    current_ranks().gather(None)  # Leave together, or the others would lose their connection to this one.
    return result


def with_batch_size(spec: ArmSpec) -> ArmSpec:
    """The default batch size is looked up here, because a revision may have another."""
    workloads.expand(spec.name, spec.options)
    default = workloads.default_batch_size(spec.name, spec.options, find_device(spec.settings.device).asynchronous)
    if default is None and spec.batch_size is not None:
        raise batch_size_unreachable(spec.name)
    return dataclasses.replace(spec, batch_size=spec.batch_size or default)


def _count_flops(runner: WorkloadRunner, result: Measurement) -> None:
    started = time.perf_counter()
    workload, placement, held = runner.built.workload, runner.step.placement, runner.held
    if runner.trains:  # Make room.
        runner.step.optimizer.zero_grad()
        getattr(runner.step.optimizer, "state", {}).clear()
    count_of = partial(count_step, workload, placement, train=runner.trains, restore=False)
    convolution_share = 0.0
    if runner.spec.repeat == 0 or held.shapes_differ:
        batches = held.batches[: runner.timer.period]
        counts = list(map(count_of, batches))
        result.flops_per_step = fmean(count.total for count in counts) * runner.per_step
        convolution_share = counts[0].convolution_share
        if not convolution_share:  # So that the result does not name a switch that touched nothing.
            result.tf32["convolution"] = False
        note_uncounted(result, counts[0])
        if not runner.trains and runner.built.generated:  # At batch 1, as published: some work is done once a batch.
            one = map_tensors(lambda tensor: tensor[:1], batches[0])
            record_forward(result, count_of(one), 1)
        elif not runner.trains:
            record_forward(result, counts[0], held.counts[0].samples)
    result.counting_seconds = time.perf_counter() - started
    if runner.spec.find_peak:
        result.peak = find_peak(runner.timer.device, placement.arithmetic, convolution_share)
