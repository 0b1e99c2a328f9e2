"""The state of a run in progress, kept up from its growing logs in bounded memory."""

from pathlib import Path
from typing import NamedTuple

import psutil

from stepwatch.analysis.rates import Rates, sum_of_rates
from stepwatch.records.steplog import Block, LogReader, Reading, Start, Tail, logged_ranks


class RankProgress:
    def __init__(self, folder: Path, rank: int) -> None:
        self.rank = rank
        self.start = Start()
        self.rates = Rates()
        self.memory_bytes: int | None = None
        self.closed = False
        self._reader = LogReader(folder, rank)

    def update(self) -> None:
        for record in self._reader.read():
            if isinstance(record, Start):
                self.start, self.rates, self.closed = record, Rates(), False
            elif isinstance(record, Block):
                self.rates.add(record)
            elif isinstance(record, Reading):
                self.memory_bytes = record.device_memory_bytes or record.host_memory_bytes
            elif isinstance(record, Tail):
                self.closed = record.closed

    @property
    def steps(self) -> int:
        return self.rates.total.steps + (self.start.resumed_from.steps if self.start.resumed_from else 0)

    def is_running(self) -> bool:
        return not self.closed and (self.start.pid is None or psutil.pid_exists(self.start.pid))


class Snapshot(NamedTuple):
    """Over the last few seconds of training."""

    steps: int
    samples_per_sec: float | None
    step_median_sec: float | None
    step_p95_sec: float | None
    blocks: list[Block]
    memory_bytes: int | None
    ranks: list[RankProgress]
    world_size: int


class Progress:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ranks: dict[int, RankProgress] = {}

    def update(self) -> Snapshot | None:
        """None until there has been a step."""
        for number in logged_ranks(self._folder):
            if number not in self._ranks:
                self._ranks[number] = RankProgress(self._folder, number)
            self._ranks[number].update()
        ranks = [rank for _, rank in sorted(self._ranks.items()) if rank.steps]
        if not ranks:
            return None
        start = ranks[0].start
        rate = sum_of_rates(rank.rates.work("recent").per_sec("samples") for rank in ranks)
        times = sorted(value / 1e6 for block in ranks[0].rates.recent for value in block.step_us)
        return Snapshot(
            steps=max(rank.steps for rank in ranks),
            samples_per_sec=rate and rate * start.distinct_share,
            step_median_sec=times[len(times) // 2] if times else None,
            step_p95_sec=times[len(times) * 95 // 100] if times else None,
            blocks=[block for rank in ranks for block in rank.rates.recent],
            memory_bytes=max(rank.memory_bytes or 0 for rank in ranks) or None,
            ranks=ranks,
            world_size=start.world_size,
        )
