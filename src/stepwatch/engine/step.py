"""The training step and the inference step. The same code is timed by experiments and run by `Trainer`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stepwatch.engine.closures import closure_runner
from stepwatch.engine.distributed.parallelize import Replicated, shard
from stepwatch.engine.distributed.ranks import current_ranks
from stepwatch.engine.gradients import LossScaler, clip_gradients, copying_new_gradients, parameters_of
from stepwatch.engine.loss_weights import LossWeights, MicroBatch
from stepwatch.engine.multi_model.functional_call import check_stacks_suit
from stepwatch.engine.multi_model.mean_loss import checking_over_ranks
from stepwatch.engine.nonfinite import GRADIENT_NORM, WHOLE_STEP, BatchLoss, NonFiniteCheck
from stepwatch.engine.objective import Objective, Terms, read_loss
from stepwatch.engine.optimizer_calls import plain_update, quick_zero_grad
from stepwatch.engine.placement import Placement
from stepwatch.engine.workload import Workload
from stepwatch.measure.device import Device
from stepwatch.records.errors import UsageError
from stepwatch.records.settings import Settings


def no_lap(phase: str) -> None:
    pass


class Step:
    """One update from one or more batches.

    When torch.distributed has several ranks, all of them must make a Step, and call it, together.
    """

    def __init__(self, workload: Workload, settings: Settings, device: Device) -> None:
        if settings.clip_grad is None and workload.clip_grad is not None:
            settings = replace(settings, clip_grad=workload.clip_grad, clip_mode="norm")
        self.workload, self.settings, self.device = workload, settings, device
        self.lap: Callable[[str], None] = no_lap
        """Called with a phase's name as it ends."""
        self.before_backward: Callable[[Any, Terms, Any, Any], None] | None = None
        """Called with a batch, its terms, prediction and target. It may change the terms."""
        self.updates = 0
        self.skipped = 0
        """Steps that made no update, because their loss or gradients were not finite."""

        self.ranks = current_ranks()
        self.sharded = self.ranks.size > 1 and settings.parallel == "fsdp2"
        self.placement = Placement(settings, device.torch)
        self.objective = Objective(workload.model, workload.loss, workload.extra_terms)
        self.parallel: Any = None
        """With several ranks, the DDP or FSDP2 wrapper that averages their gradients."""
        self._objective_call = self.placement.wrap_forward(self._prepare_objective())
        self.optimizer = self._make_optimizer()
        self.lr_schedule = None if workload.scheduler is None else LrSchedule(workload, self.optimizer)
        self.scaler = LossScaler(device.torch.type) if self.placement.arithmetic == torch.float16 else None
        self.loss_weights = LossWeights(workload, self.ranks, self.placement)
        self.check = NonFiniteCheck(settings.nonfinite, self.scaler, self.objective, device, self.ranks)
        second_order = getattr(self.optimizer, "is_second_order", False)
        self.backward = workload.backward or (lambda loss: loss.backward(create_graph=second_order))
        if settings.uses_cuda_graphs and settings.accumulate * settings.micro_batches > 1:
            self.backward = copying_new_gradients(self.backward, self.optimizer)
        self.zero_grad, self.update = quick_zero_grad(self.optimizer), plain_update(self.optimizer)
        self._run_by_closure = closure_runner(self)

    def __call__(self, batches: Sequence[Any]) -> None:
        self.run(self.loss_weights.divide(batches))

    def run(self, micro_batches: list[MicroBatch]) -> None:
        lap, check = self.lap, self.check
        losses: list[BatchLoss] = []
        if check.waits:
            check.save_buffers()

        if self._run_by_closure is not None:
            updated = self._run_by_closure(micro_batches, losses)
        else:
            self.zero_grad()
            lap("optimizer")
            for micro_batch in micro_batches:
                if self.parallel is not None:
                    self.parallel.set_requires_gradient_sync(micro_batch is micro_batches[-1])
                terms = self.forward(micro_batch.batch)
                loss, share = terms[next(iter(terms))], micro_batch.share
                if type(share) is Tensor or share != 1:
                    loss = loss * share
                self.backward(loss if self.scaler is None else self.scaler.scale(loss))
                losses.append(BatchLoss(micro_batch.index, micro_batch.weight, check.detach(terms)))
                del loss  # Its graph must not outlive the pass.
                lap("backward")
            if updated := self.unscale_check_and_clip(losses):
                self.update()

        if updated:
            self.updates += 1
            if self.lr_schedule is not None:
                self.lr_schedule.after_update(self.updates)
        else:
            self.skipped += 1
        check.record(losses)
        lap("optimizer")

    def forward(self, batch: Any) -> Terms:
        """The batch's loss terms. Its prediction is let go, so that backward can free it as in a plain loop."""
        lap, placement = self.lap, self.placement
        batch = placement.batch(batch)
        if not placement.as_on_host:  # Otherwise nothing was moved, and the lap would cost more than it times.
            lap("data")
        terms, prediction, target = read_loss(self._objective_call(batch))
        lap("forward")
        if self.before_backward is not None:
            self.before_backward(batch, terms, prediction, target)
            lap("other")
        return terms

    def unscale_check_and_clip(self, losses: list[BatchLoss]) -> bool:
        """Make the gradients ready for the update. False if it must be left out."""
        check, settings = self.check, self.settings
        if check.waits and not check.wait_until_known_finite(losses, self.optimizer):
            return False
        if settings.clip_grad is not None:
            norm = clip_gradients(parameters_of(self.optimizer), settings.clip_grad, settings.clip_mode)
            if norm is not None:
                losses.append(BatchLoss(WHOLE_STEP, 1, check.detach({GRADIENT_NORM: norm})))
        # Without waiting, an accelerator's losses are checked only when they arrive.
        return check.waits or not check.on_host or check.are_finite(check.info, losses) or not check.halts

    def saw_nonfinite(self) -> bool:
        """Whether a loss or a gradient norm on this rank has been NaN or infinite. Waits for the device."""
        self.check.flush()
        return self.check.saw_nonfinite

    def _prepare_objective(self) -> Callable[[Any], Any]:
        objective, settings = self.objective, self.settings
        if not objective.model.training:  # Otherwise layers that the user put in eval mode stay so.
            objective.model.train()
        for transform in self.placement.transforms:
            transform.model(objective.model)
        root: Any
        if self.sharded:
            self.placement.convert(objective)
            shard(objective, self.device.torch, self.ranks)
            root, self.parallel = objective.compiled(settings), objective
        else:
            self.placement.module(objective)
            root = objective.compiled(settings)
            if self.ranks.size == 1:
                if root is not objective:
                    return root
                # Nobody else holds it, so it has no hooks to call.
                return objective.forward if objective.extra_terms else partial(objective.function, objective.model)
            root = self.parallel = Replicated(root, settings.find_unused_parameters, self.device.torch)
        return checking_over_ranks(root, self.sharded, self.workload.sharding)

    def _make_optimizer(self) -> Any:
        workload = self.workload
        if workload.param_groups is not None:
            parameters = workload.param_groups(workload.model)
        elif not (parameters := [each for each in self.objective.parameters() if each.requires_grad]):
            raise UsageError("The model has no trainable parameters. Unfreeze some, or use --bench inference.")
        optimizer = workload.optimizer(parameters)
        if not hasattr(optimizer, "param_groups"):
            raise UsageError(f"Workload's optimizer returned a {type(optimizer).__name__}, not an optimizer.")
        check_stacks_suit(optimizer)
        for transform in self.placement.transforms:
            transform.optimizer(optimizer)
        return optimizer


class InferenceStep:
    """A forward pass under the same settings as a training step."""

    def __init__(self, workload: Workload, settings: Settings, device: Device) -> None:
        self.placement = Placement(settings, device.torch)
        self.objective = Objective(workload.model, workload.forward or workload.loss)
        self.placement.module(self.objective)
        self.objective.eval()
        self._forward = self.placement.wrap_forward(self.objective.compiled(settings))
        allowed = all(transform.allows_inference_mode for transform in self.placement.transforms)
        self._without_gradients = torch.inference_mode if allowed else torch.no_grad

    def __call__(self, batches: Sequence[Any]) -> Any:
        with self._without_gradients():
            for batch in batches:
                output = self._forward(self.placement.batch(batch))
        return output


class LrSchedule:
    """Advances a workload's rate scheduler, in whichever way that scheduler asks to be called."""

    def __init__(self, workload: Any, optimizer: Optimizer) -> None:
        self.scheduler = scheduler = workload.scheduler(optimizer)
        if not hasattr(scheduler, "step"):
            raise UsageError(f"Workload's scheduler returned a {type(scheduler).__name__}, not a scheduler.")
        self._on_plateau = isinstance(scheduler, ReduceLROnPlateau)
        self._from_timm = hasattr(scheduler, "step_update")  # It is told of both, and knows which it counts.
        self._each_step = workload.scheduler_interval == "step" and not self._on_plateau

    def after_update(self, updates: int) -> None:
        if self._from_timm:
            self.scheduler.step_update(updates)
        elif self._each_step:
            self.scheduler.step()

    def after_epoch(self, epochs: int, metric: float | None) -> None:
        if self._from_timm:
            self.scheduler.step(epochs, metric)
        elif self._on_plateau:
            if metric is not None:
                self.scheduler.step(metric)
        elif not self._each_step:
            self.scheduler.step()
