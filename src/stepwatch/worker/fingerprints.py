"""Feeding a `Fingerprinter` with the first steps of a workload or a script."""

from collections.abc import Sequence
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.engine.rng import host_fingerprint, seed_everything
from stepwatch.engine.step import Step
from stepwatch.measure.autograd_graph import weights_behind
from stepwatch.measure.determinism import nudge, remove_dropout_from, take_removed_rates
from stepwatch.measure.device import Device, device_in_use
from stepwatch.measure.fingerprint import Fingerprinter
from stepwatch.profiler.names import variables_in_scope, weight_names
from stepwatch.records.fingerprint import Fingerprint
from stepwatch.records.trials import Check
from stepwatch.worker.batch_source import StepInput

_MOST_OVERFLOWS = 30


def workload_fingerprint(step: Any, inputs: Sequence[StepInput], check: Check, device: Device) -> Fingerprint:
    fingerprinter, draws = Fingerprinter(), False
    _prepare(step.objective, check)
    if check.describes and not isinstance(step, Step):
        fingerprinter.note_start(step.objective.parameters())
    for number, (batches, _) in enumerate(islice(cycle(inputs), check.steps)):
        fingerprinter.add_batch(batches)
        seed_everything(number)
        before = device.random_state()
        if isinstance(step, Step):
            _train(step, batches, fingerprinter, number, notes_precision=check.describes and not number)
        else:
            fingerprinter.add_output(output := step(batches))
            fingerprinter.note_precision([output] if check.describes else [])
        fingerprinter.add_draws(_random_states(device), take_removed_rates())
        draws = draws or not torch.equal(before, device.random_state())
    names = {id(weight): name.removeprefix("model.") for name, weight in step.objective.named_parameters()}
    return fingerprinter.finish(step.objective.buffers(), draws_random_numbers=draws, names=names)


def _train(step: Step, batches: Any, fingerprinter: Fingerprinter, seed: int, *, notes_precision: bool) -> None:
    optimizer = step.optimizer
    losses: list[float] = []
    if not isinstance(optimizer, torch.optim.Optimizer) or hasattr(optimizer, "batch_step"):  # No hook will fire.
        fingerprinter.note_weights(optimizer)

    def before_backward(batch: Any, terms: dict[str, Any], *_: Any) -> None:
        loss = next(iter(terms.values()))
        losses.append(float(loss.detach()))
        fingerprinter.note_precision([loss] if notes_precision else [])

    step.before_backward = before_backward
    is_torchs = isinstance(optimizer, torch.optim.Optimizer)
    hook = optimizer.register_step_pre_hook(lambda *_: fingerprinter.before_update(optimizer)) if is_torchs else None
    for _ in range(_MOST_OVERFLOWS):  # A float16 loss scale first has to come down, on the same batch.
        seed_everything(seed)
        losses.clear()
        window, updates = step.loss_weights.divide(batches), step.updates
        step.run(window)
        if step.updates > updates or step.scaler is None:
            break
    if hook is not None:
        hook.remove()
    step.before_backward = None
    fingerprinter.after_update(optimizer)
    fingerprinter.add_loss(sum(float(each.share) * loss for each, loss in zip(window, losses, strict=False)))


class ScriptObserver:
    """Takes the fingerprint of a script's first steps, as the tracker shows them, less any that a scaler skipped."""

    def __init__(self, check: Check) -> None:
        self._check, self._fingerprinter = check, Fingerprinter()
        self._models: list[nn.Module] = []
        self._updating: list[Any] = []
        self._by_hand: SimpleNamespace | None = None
        """Stands in for an optimizer where a script has none."""
        self._steps = self._updates = 0
        self._loss, self._has_updated = 0.0, False
        self._random_state: Tensor | None = None
        self._draws = False
        self._states_at_backward: object = None

    def meet(self, model: nn.Module) -> None:
        _prepare(model, self._check)
        self._models.append(model)

    def batch_fetched(self, batch: Any) -> None:
        self._fingerprinter.add_batch(batch)
        if self._steps:  # What augmentation draws does not count.
            self._random_state = device_in_use().random_state()

    def before_backward(self, losses: Sequence[Any], *, by_hand: bool) -> None:
        self._loss += sum(float(loss.detach()) for loss in losses if isinstance(loss, Tensor) and loss.numel() == 1)
        if self._check.describes and not self._steps:
            self._fingerprinter.note_precision(losses)
        self._states_at_backward = _random_states(device_in_use())
        before, self._random_state = self._random_state, None
        self._draws |= before is not None and not torch.equal(before, device_in_use().random_state())
        if by_hand and self._by_hand is None:
            # A compiler or autocast would change the graph's order, but only a module's.
            weights = [each for model in self._models for each in model.parameters()]
            self._by_hand = SimpleNamespace(param_groups=[{"params": weights or list(weights_behind(losses))}])
            self._fingerprinter.note_weights(self._by_hand)

    def after_backward(self) -> None:
        if self._by_hand is not None:
            self.before_update(self._by_hand)

    def before_update(self, optimizer: Any) -> None:
        if not getattr(optimizer, "found_inf", False):  # How a scaler has a fused optimizer skip the update.
            self._fingerprinter.before_update(optimizer)
            self._updating.append(optimizer)

    def after_update(self) -> None:
        while self._updating:
            self._fingerprinter.after_update(self._updating.pop())
            self._has_updated = True

    def end_step(self) -> bool:
        """Note the end of a step, and return whether enough have been seen."""
        self._steps += 1
        if self._has_updated:
            self._updates += 1
            self._fingerprinter.add_loss(self._loss)
            self._fingerprinter.add_draws(self._states_at_backward, take_removed_rates())
        self._loss, self._has_updated, self._random_state = 0.0, False, device_in_use().random_state()
        return self._updates >= self._check.steps or self._steps >= self._check.steps + _MOST_OVERFLOWS

    def fingerprint(self) -> Fingerprint:
        buffers = [buffer for model in self._models for buffer in model.buffers()]
        names = weight_names(self._models, variables_in_scope()) if self._check.describes else None
        return self._fingerprinter.finish(buffers, draws_random_numbers=self._draws, names=names)


def _random_states(device: Device) -> object:
    return host_fingerprint(), device.random_state().numpy().tobytes()


def _prepare(model: nn.Module, check: Check) -> None:
    if check.without_dropout:
        remove_dropout_from(model)
    if check.nudge:
        nudge(model, check.nudge)
