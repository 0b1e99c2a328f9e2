"""Counting a workload's FLOPs, after a trial or in place of one, and finding the peak to hold them against."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.engine.objective import loss_of, main_output
from stepwatch.engine.placement import Placement
from stepwatch.engine.workload import Workload
from stepwatch.measure.device import Device, find_device
from stepwatch.measure.flops import count_call, count_with, without_weights
from stepwatch.measure.peaks import datasheet_peak, measured_peak
from stepwatch.records.flops import FlopCount, Peak
from stepwatch.records.settings import Settings
from stepwatch.records.trials import ArmSpec, Measurement
from stepwatch.transforms import applied
from stepwatch.transforms.backend_flags import uses_tf32
from stepwatch.transforms.precision import arithmetic_of
from stepwatch.worker.batch_source import hold_batches
from stepwatch.worker.build import build, describe
from stepwatch.worker.channel import Channel
from stepwatch.workloads import BuiltWorkload


def count_step(workload: Workload, placement: Placement, batch: Any, *, train: bool, restore: bool = True) -> FlopCount:
    def call() -> object:
        if train:
            return loss_of(workload.loss(workload.model, placement.batch(batch)))
        return (workload.forward or workload.loss)(workload.model, placement.batch(batch))

    return count_call(workload.model, placement.wrap_forward(call), backward=train, restore=restore)


def find_peak(device: Device, arithmetic: torch.dtype, convolution_share: float) -> Peak:
    """The rate at which a step's FLOPs could run under the current settings.

    TF32 is allowed apart for convolutions and for other products, so in float32 each part has a peak of its own.
    """
    tf32 = uses_tf32(device.torch)
    if arithmetic != torch.float32 or not any(tf32.values()):
        return _peak_of(device, arithmetic, tf32=False)
    as_tf32 = convolution_share * tf32["convolution"] + (1 - convolution_share) * tf32["matmul"]
    shares = {True: as_tf32, False: 1 - as_tf32}
    parts = [(share, _peak_of(device, arithmetic, tf32=is_on)) for is_on, share in shares.items() if share > 1e-6]
    is_listed = all(peak.source == "datasheet" for _, peak in parts)
    return Peak(1 / sum(share / peak.flops_per_sec for share, peak in parts), "datasheet" if is_listed else "measured")


def _peak_of(device: Device, arithmetic: torch.dtype, *, tf32: bool) -> Peak:
    name: Any = "tf32" if tf32 else str(arithmetic).removeprefix("torch.")
    listed = datasheet_peak(device.name() or "", name) if device.asynchronous else None
    if listed is not None:
        return listed
    with applied(Settings(tf32=tf32 if device.asynchronous else None)):
        return measured_peak(device.torch, arithmetic, device.synchronize)


def peak_under(request: tuple[Settings, float], channel: Channel) -> Peak:
    """The job that finds the peak for `tune`, given the settings and the convolutions' share of the FLOPs."""
    settings, convolution_share = request
    with applied(settings):
        return find_peak(find_device(settings.device), arithmetic_of(settings), convolution_share)


def profile(spec: ArmSpec, channel: Channel) -> Measurement | None:
    device = find_device(spec.settings.device)
    made: list[Measurement] = []

    def count(built: BuiltWorkload, where: torch.device) -> FlopCount:
        channel.progress("counting FLOPs")
        made.append(_count(spec, built, device, where))
        assert made[-1].profile is not None
        return made[-1].profile

    counted = without_weights(lambda: build(spec), count) if spec.unallocated else count(build(spec), device.torch)
    return None if counted is None else made[-1]


def _count(spec: ArmSpec, built: BuiltWorkload, device: Device, where: torch.device) -> Measurement:
    workload = built.workload
    # Precision changes no count, and the meta device has no autocast.
    placement = Placement(dataclasses.replace(spec.settings, precision="float32"), where)
    for module in (workload.model, workload.loss):
        if isinstance(module, nn.Module):
            placement.module(module)
    held = hold_batches(workload, placement, at_most=1)
    batch, samples = held.batches[0], held.counts[0].samples
    workload.model.eval()
    if spec.mode == "profile":
        forward = count_step(workload, placement, batch, train=False)
    else:
        forward = count_with(spec.mode.removeprefix("profile_"), _Prediction(workload, batch), (torch.zeros(1),))
    measurement = describe(built, device, samples)
    measurement.profile = forward
    record_forward(measurement, forward, samples)
    if spec.mode == "profile":
        try:  # In eval mode still: batch norm refuses to train on one sample.
            measurement.profile = count_step(workload, placement, batch, train=True)
        except Exception as error:
            if where.type == "meta" and not built.generated:  # A loss may read values, which needs real ones.
                raise
            measurement.notes.append(f"Backward could not be counted: {type(error).__name__}: {error!s:.200}")
        else:
            measurement.flops_per_step = measurement.profile.total
            note_uncounted(measurement, measurement.profile)
    return measurement


class _Prediction(nn.Module):
    """Inference in the one shape that a tracer takes: a tensor in and a tensor out."""

    def __init__(self, workload: Workload, batch: Any) -> None:
        super().__init__()
        self.model = workload.model
        self.run = lambda: (workload.forward or workload.loss)(self.model, batch)

    def forward(self, unused: Tensor) -> Tensor:
        return main_output(self.run())


def record_forward(measurement: Measurement, count: FlopCount, samples: int | None) -> None:
    if samples:
        measurement.forward_flops_per_sample = count.forward / samples
        measurement.activations_per_sample = None if count.activations is None else count.activations / samples
    note_uncounted(measurement, count)


def note_uncounted(measurement: Measurement, count: FlopCount) -> None:
    note = f"FLOPs are a lower bound: they leave out {', '.join(sorted(count.uncounted))}."
    if count.uncounted and note not in measurement.notes:
        measurement.notes.append(note)
