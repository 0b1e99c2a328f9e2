"""A forward pass under the same settings as a training step."""

from collections.abc import Sequence
from typing import Any

import torch

from stepwatch.engine.objective import Objective, compiled
from stepwatch.engine.placement import Placement
from stepwatch.engine.workload import Workload
from stepwatch.measure.device import Device
from stepwatch.records.settings import Settings


class InferenceStep:
    def __init__(self, workload: Workload, settings: Settings, device: Device) -> None:
        self.placement = Placement(settings, device.torch)
        self.objective = Objective(workload.model, workload.forward or workload.loss)
        self.placement.module(self.objective)
        self.objective.eval()
        self._run = compiled(self.objective, settings)
        # TorchScript and AOT autograd trace with tensors that inference mode forbids them to keep.
        traced = settings.torchscript or settings.aot_autograd
        self._without_gradients = torch.no_grad if traced else torch.inference_mode

    def __call__(self, batches: Sequence[Any]) -> Any:
        with self._without_gradients(), self.placement.autocast():
            for batch in batches:
                output = self._run(self.placement.batch(batch))
        return output
