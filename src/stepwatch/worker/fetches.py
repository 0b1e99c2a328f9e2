"""The samples that a script's timed steps took from its loaders."""

from statistics import mode
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from stepwatch.monitor.hooks import hide_from_compiler
from stepwatch.monitor.tally import Tally
from stepwatch.records.steplog import plus


class Fetches:
    """It lasts as long as the process. The data sets that train are those that the second step reads."""

    def __init__(self) -> None:
        self._by_step: list[list[int | None]] = [[]]
        self._trained: set[int] = set()
        fetch, tally = _BaseDataLoaderIter.__next__, Tally()

        def counting(iterator: Any) -> Any:
            batch, feed = fetch(iterator), tally.feed_of(iterator)
            if len(self._by_step) == 2:
                self._trained.add(feed.dataset)
            samples = feed.count(batch).samples
            if feed.dataset in self._trained:
                self._by_step[-1].append(samples)
            return batch

        hide_from_compiler(counting, with_callees=True)
        _BaseDataLoaderIter.__next__ = counting  # type: ignore[method-assign, assignment]

    def end_step(self) -> None:
        self._by_step.append([])

    def of_last(self, steps: int) -> tuple[int | None, int | None]:
        """Their samples, and the usual batch size. Unknown unless they fetched as many batches as steps usually do."""
        batches = [samples for step in self._by_step[-steps - 1 : -1] for samples in step]
        if not batches or len(batches) != steps * mode(map(len, self._by_step[1:-1])):
            return None, None
        return plus(*batches), mode(batches)
