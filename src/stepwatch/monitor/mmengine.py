"""A `Meter` as a hook for MMEngine's Runner, after EasyCV's hook of the same name for mmcv."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stepwatch.measure.counting import Count
from stepwatch.monitor.callbacks import Metered
from stepwatch.records.errors import require
from stepwatch.records.options import check_number

require("mmengine", "ThroughputHook")

from mmengine.dataset import pseudo_collate  # noqa: E402
from mmengine.hooks import Hook, LoggerHook  # noqa: E402
from mmengine.registry import HOOKS  # noqa: E402

KEY = "train/avg throughput"


@HOOKS.register_module()
class ThroughputHook(Metered, Hook):  # type: ignore[misc]
    """Logs `avg throughput`: samples a second over all ranks, since the first `warmup_iters` of the epoch."""

    priority = "NORMAL"  # Before the logger

    def __init__(self, warmup_iters: int = 0, **options: Any) -> None:
        check_number("warmup_iters", warmup_iters, whole=True)
        super().__init__(warmup_iters, **options)
        self.warmup_iters = warmup_iters

    def before_train(self, runner: Any) -> None:
        accumulate = getattr(runner.optim_wrapper, "_accumulative_counts", 1)
        self._warmup = math.ceil(self.warmup_iters / accumulate)
        self._out = self._out or Path(runner.log_dir, "stepwatch")
        collate = runner.train_dataloader.collate_fn
        self._unstacked = getattr(collate, "func", collate) is pseudo_collate
        self._intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)] or [10]
        self._accumulates, self._in_epoch = accumulate > 1, False
        self._begin(runner.train_dataloader)

    def before_train_epoch(self, runner: Any) -> None:
        self._in_epoch = True
        self._end_pause()
        runner.message_hub.log_scalars.pop(KEY, None)  # The last epoch's figure must not be logged for this one.
        if self.meter is not None:
            self.meter.new_epoch(self._warmup or 0)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._add(data_batch)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.meter is not None and (not self._accumulates or runner.optim_wrapper.should_update()):
            self.meter.step()
        logging = any(self.every_n_inner_iters(batch_idx, interval) for interval in self._intervals)
        if runner.world_size == 1 or logging or self.end_of_epoch(runner.train_dataloader, batch_idx):
            for rate in self._rates("epoch", "samples").values():
                # With a history of one value, no window of the logger's has anything to average.
                runner.message_hub.log_scalars.pop(KEY, None)
                runner.message_hub.update_scalar(KEY, rate, resumed=False)

    def after_train_epoch(self, runner: Any) -> None:
        self._in_epoch = False
        self._begin_pause()

    def before_val(self, runner: Any) -> None:
        self._begin_pause()

    def after_val(self, runner: Any) -> None:
        if getattr(self, "_in_epoch", True):
            self._end_pause()

    def after_train(self, runner: Any) -> None:
        self._end(quietly=runner.rank != 0)

    def _count(self, batch: Any) -> Count:
        if isinstance(batch, Mapping) and isinstance(batch.get("data_samples"), list | tuple):
            return Count(len(batch["data_samples"]))
        return Count(_list_length(batch)) if self._unstacked else super()._count(batch)


def _list_length(batch: Any) -> int:
    """MMEngine's default collation stacks nothing: it keeps an item's structure, with a list in each leaf's place."""
    first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    nested = isinstance(first, Mapping | Sequence) and not isinstance(first, str | bytes)
    return _list_length(first) if nested else len(batch)
