"""A `Meter` as a callback for Lightning's Trainer."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from stepwatch.monitor.callbacks import Metered
from stepwatch.records.errors import require


def _callback_class() -> Any:
    """Lightning comes under two names, and each takes only its own callbacks."""
    older = "pytorch_lightning" in sys.modules or (not find_spec("lightning") and find_spec("pytorch_lightning"))
    if older and "lightning" not in sys.modules:
        return import_module("pytorch_lightning").Callback
    require("lightning", "The Lightning callback")
    return import_module("lightning.pytorch").Callback


class ThroughputCallback(Metered, _callback_class()):  # type: ignore[misc]
    """Logs `throughput/samples_per_sec` and `throughput/tokens_per_sec` every `log_every_n_steps`, over all ranks."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begin(trainer.train_dataloader, (trainer.distributed_sampler_kwargs or {}).get("num_replicas"))
        self._updates, self._steps = trainer.global_step, 0
        # With manual optimisation, no event separates one optimizer's update from the next forward pass.
        self._forward, self._update = ("forward", "optimizer") if module.automatic_optimization else ("other", "other")

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self.meter is not None:
            self.meter.new_epoch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self.meter is not None:
            self.meter.lap("other")
            self._add(batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if self.meter is not None:
            self.meter.lap(self._forward)

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if self.meter is not None:
            self.meter.lap("backward")

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        updates = trainer.global_step
        if self.meter is None or updates == self._updates:  # Gradients are being accumulated.
            return
        self.meter.lap(self._update)
        self.meter.step()
        self._updates, self._steps = updates, self._steps + 1
        if trainer.log_every_n_steps and self._steps % trainer.log_every_n_steps == 0:
            rates = self._logged_rates()
            trainer.callback_metrics.update({name: torch.tensor(rate) for name, rate in rates.items()})
            for logger in trainer.loggers if rates else ():
                logger.log_metrics(rates, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._begin_pause()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._end_pause()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end(quietly=True)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._end(quietly=not trainer.is_global_zero)  # By now the progress bar is out of the way.
