"""What a summary says of the collectors' measurements: its fields, its rows, and notes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from stepwatch.analysis.gpu import Cards, readings_text
from stepwatch.analysis.history import History
from stepwatch.analysis.stacks import line_shares
from stepwatch.records.formatting import size
from stepwatch.records.training import GpuReading, TrainingSummary


def measurement_fields(histories: list[History]) -> Iterator[tuple[str, Any]]:
    """Values for fields of `TrainingSummary`, from each rank's log. An older log may lack a measurement."""
    yield "peak_memory_bytes", max(history.peak_memory_bytes or 0 for history in histories) or None
    reserved = (reading.peak_reserved_bytes or 0 for history in histories for reading in history.readings)
    yield "peak_reserved_bytes", max(reserved, default=0) or None
    yield from cards_of(histories).fields(_rate_with_evaluation(histories)).items()
    yield "lines", line_shares(histories[0])


def cards_of(histories: list[History]) -> Cards:
    """The GPUs' use, from the readings that began after warm-up."""
    by_rank = [
        [reading.use for before, reading in pairwise(history.records(GpuReading)) if before.step >= history.warmup]
        for history in histories
    ]
    return Cards(by_rank if len(histories) >= histories[0].start.world_size else [])


def _rate_with_evaluation(histories: list[History]) -> float | None:
    if not all(history.work.samples and history.work.seconds for history in histories):
        return None
    rates = ((each.work.samples or 0) / (each.work.seconds + each.evaluation_seconds) for each in histories)
    return sum(rates) * histories[0].start.distinct_share


def measurement_rows(summary: TrainingSummary) -> Iterator[tuple[str, str]]:
    """A label and its text for each row, in the terminal and in reports."""
    if summary.peak_memory_bytes:
        device = summary.environment and summary.environment.device
        memory = f"{size(summary.peak_memory_bytes)} at peak" + (f" on {device}" if device else "")
        memory += ", with libraries and other mapped files" if device == "cpu" else ""
        if (reserved := summary.peak_reserved_bytes) and summary.environment:
            memory += f"; {size(reserved)} reserved of {size(summary.environment.device_memory_bytes)}"
        yield "Memory", memory
    readings = summary.gpu_busy_share, summary.gpu_memory_used_bytes, summary.gpu_watts, summary.joules_per_sample
    if text := readings_text(*readings):
        yield "GPU", text


def lost_time_notes(history: History) -> Iterator[str]:
    """Notes on time that the measurements show to be lost, but whose cause is too unclear for a finding."""
    if history.work.seconds < 0.5:
        return
    if (starved := history.starved_share() or 0.0) >= 0.1:
        yield f"The training thread waited for a core {starved:.0%} of the time. A quiet machine would be faster."
