"""The one step: what is measured is what trains."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.engine.gradients import LossScaler, clip_gradients
from stepwatch.engine.losses import loss_of
from stepwatch.engine.objective import Objective, compiled
from stepwatch.engine.placement import Placement
from stepwatch.engine.recompute import enable_recomputation
from stepwatch.engine.workload import Workload
from stepwatch.measure.device import Device
from stepwatch.records.errors import UsageError
from stepwatch.records.settings import Settings


def _no_lap(phase: str) -> None:
    pass


class Step:
    """One update from one or more batches. The only place that steps an optimizer."""

    def __init__(self, workload: Workload, settings: Settings, device: Device) -> None:
        self.workload, self.settings = workload, settings
        self.lap: Callable[[str], None] = _no_lap
        """Called with a phase's name as it ends."""
        self.updates = 0
        self.skipped = 0
        """Steps whose float16 gradients overflowed."""

        self.placement = Placement(settings, device.torch)
        self.objective = Objective(workload.model, workload.loss)
        self.placement.module(self.objective)
        if not workload.model.training:  # Otherwise layers that the user put in eval mode stay so.
            workload.model.train()
        if settings.grad_checkpointing:
            enable_recomputation(workload.model)
        self.optimizer = workload.optimizer(self._parameter_groups())
        if not hasattr(self.optimizer, "param_groups"):
            raise UsageError(f"Workload's optimizer returned a {type(self.optimizer).__name__}, not an optimizer.")
        self.scheduler = None if workload.scheduler is None else workload.scheduler(self.optimizer)
        self.scaler = LossScaler(device.torch.type) if self.placement.arithmetic == torch.float16 else None
        self._second_order = getattr(self.optimizer, "is_second_order", False)
        self._run = compiled(self.objective, settings)

    def __call__(self, batches: Sequence[Any]) -> Tensor:
        lap, placement, scaler = self.lap, self.placement, self.scaler
        self.optimizer.zero_grad()
        lap("optimizer")
        for batch, share in zip(batches, self._shares(batches), strict=True):
            batch = placement.batch(batch)
            lap("data")
            with placement.autocast():
                loss = loss_of(self._run(batch))
            lap("forward")
            weighted = loss if share == 1 else loss * share
            (weighted if scaler is None else scaler.scale(weighted)).backward(create_graph=self._second_order)
            lap("backward")
        if scaler is not None and scaler.unscale_finds_overflow(self.optimizer):
            self.skipped += 1
        else:
            self._update()
        if scaler is not None:
            scaler.update()
        lap("optimizer")
        return loss

    def _update(self) -> None:
        if self.settings.clip_grad is not None:
            trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
            clip_gradients(trained, self.settings.clip_grad, self.settings.clip_mode)
        self.optimizer.step()
        self.updates += 1
        if self.scheduler is not None:
            self.scheduler.step()

    def _parameter_groups(self) -> Any:
        if self.workload.param_groups is not None:
            return self.workload.param_groups(self.workload.model)
        trainable = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        if not trainable:
            raise UsageError("The model has no trainable parameters. Unfreeze some, or use --bench inference.")
        return trainable

    def _shares(self, batches: Sequence[Any]) -> list[float]:
        """Each batch's weight in the update."""
        if len(batches) == 1:
            return [1]
        sizes = [self.workload.count_of(batch).samples or 1 for batch in batches]
        return [size / sum(sizes) for size in sizes]
