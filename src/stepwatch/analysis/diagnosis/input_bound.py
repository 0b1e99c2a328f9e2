"""The finding of a loop that waits for its data, with advice that fits the machine's cores."""

import math
import re
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from stepwatch.analysis.diagnosis.gains import Cores, busy_threads, cores_of, gain_without, most_gain_without
from stepwatch.analysis.diagnosis.loader_workers import restarts_of
from stepwatch.analysis.diagnosis.stall import find_stalls
from stepwatch.analysis.history import History, windows
from stepwatch.analysis.rates import Work, hottest_line, phase_seconds
from stepwatch.analysis.stacks import STEADY, WeightedStack, by_line, line_text, seconds_of, weighted_stacks
from stepwatch.records.formatting import duration, plural
from stepwatch.records.profile import InputStage
from stepwatch.records.steplog import Block, Loader
from stepwatch.records.training import Finding

MIN_STEPS = 5
MIN_DATA_SHARE = 0.25
# Below this, the wait is the loader's own bookkeeping beside a tiny model, which workers would not shorten.
MIN_DATA_SECONDS = 0.003
MIN_LINE_SHARE = 0.3
MIN_GAIN_OF_SHARING = 1.4
CHEAPER = "Make each sample cheaper: do its work ahead of time, once a batch, or once and keep the result."
_SEE_PROFILE = " stepwatch profile shows which part of it is slow in the workers."
MIN_REPEATABLE_SHARE = 0.5
_RANDOM = re.compile("rand|augment|jitter|noise|erasing|cutout", re.IGNORECASE)
_COMES_FIRST = re.compile(r"read|decode|Resize|CenterCrop|.*\.__getitem__|.*load.*")
_TENSOR_DATASET = "TensorDataset.__getitem__"
_ONLY_INDEXING = {_TENSOR_DATASET, "ConcatDataset.__getitem__", "collate", "sampling"}


class Cure(NamedTuple):
    advice: str
    saved_seconds: float = 0.0
    edit: str | None = None
    setting: str | None = None


def input_bound(history: History) -> Finding | None:
    """Steps that wait for their data. On an accelerator, a wait that queued work covers does not count."""
    work, stalls = history.work, find_stalls(history)
    all_waiting = _data_seconds(history, history.measured)
    stalled = sum(stall.seconds for stall in stalls if stall.phase == "data")
    waited = all_waiting - max(stalled, _restarting_seconds(history))
    share = waited / work.seconds
    if work.steps < MIN_STEPS or not MIN_DATA_SHARE <= share < 1 or waited < MIN_DATA_SECONDS * work.steps:
        return None
    parts = [(_data_seconds(history, part), Work.of(part)) for part in windows(history.measured, 5)]
    if median(data - max(0.15 * part.seconds, MIN_DATA_SECONDS / 2 * part.steps) for data, part in parts) < 0:
        return None  # The wait was all in one bad stretch.
    loader, is_timed = history.facts.loader, "data" in history.phases
    if loader and loader.num_workers and share < (history.starved_share() or 0.0):
        return None  # Handing a batch over takes turns between processes, and each turn waits for a core.
    message = (
        f"Each step waits {'' if is_timed else 'about '}{duration(waited / work.steps)} of its"
        f" {duration(work.seconds / work.steps)} for data"
        + ("." if loader is None else f" with num_workers={loader.num_workers}.")
    )
    location = hottest_line([block.lines for block in history.measured], "data") or (loader and loader.location)
    cure = Cure(CHEAPER)
    loading = [each for each in weighted_stacks(history, STEADY) if each.phase == "data" or each.makes_batches]
    for line, there in list(by_line(loading).items())[:1]:
        part, frame = seconds_of(there) / seconds_of(loading), there[0].user_frame
        if frame and re.search(r"next\(\s*iter\(", frame.source or ""):
            location = line
            cure = Cure("Each new iterator starts the loader afresh: make one before the loop.", 0, "next(batches)")
        elif part >= MIN_LINE_SHARE and line != (loader and loader.location) and not _only_asks(there[0]):
            location, cure = line, Cure(CHEAPER, part * waited)
            message += f" {part:.0%} of that is {line_text(there)}."
        elif loader and loader.num_workers:
            cure = Cure(CHEAPER + _SEE_PROFILE)
    if cure.edit is None:
        cure = _with_workers(cure, history, loader, waited)
    pins = history.on_accelerator and loader and not loader.pin_memory
    return Finding(
        kind="input_bound",
        message=message,
        advice=cure.advice + (" Set pin_memory=True, and copy with non_blocking=True." if pins else ""),
        time_share=share,
        location=location or None,
        gain=gain_without(history, cure.saved_seconds),
        max_gain=most_gain_without(history, all_waiting) if is_timed else None,
        edit=cure.edit,
        setting=cure.setting,
    )


def _only_asks(stack: WeightedStack) -> bool:
    """Whether the user's line is one that asks a DataLoader for a batch, and does none of the work."""
    return any(frame.file.endswith("dataloader.py") for frame in stack.called_from(stack.user_frame))


def with_stage(finding: Finding, history: History, stages: list[InputStage]) -> Finding:
    """The finding with the costliest stage of loading, which only a profile sees inside workers."""
    finding = replace(finding, advice=finding.advice.replace(_SEE_PROFILE, ""))
    if not stages or not finding.advice.startswith((CHEAPER, "Load")):
        return finding
    return _with_less_work(_with_costliest_stage(finding, history, stages), history, stages)


def repeatable_share(stages: list[InputStage]) -> float:
    """Of the loading, what a sample cache could save, as far as the stages' names tell."""
    if any(_RANDOM.search(each.name) for each in stages):
        return sum(each.time_share for each in stages if _COMES_FIRST.fullmatch(each.name))
    return sum(each.time_share for each in stages if each.name != "sampling")


def _with_less_work(finding: Finding, history: History, stages: list[InputStage]) -> Finding:
    """Work that is removed needs no core, so a setting that removes most of the wait goes before workers."""
    waited = (finding.time_share or 0.0) * history.work.seconds
    names = {each.name for each in stages}
    if _TENSOR_DATASET in names and names <= _ONLY_INDEXING:
        advice = "Index each tensor once for a batch, and not once for each sample."
        edit = "DataLoader(dataset, batch_size=None, sampler=BatchSampler(sampler, batch_size, drop_last))"
        saved, setting = 0.9 * waited, "batched_fetch=true"
    elif (share := repeatable_share(stages)) >= MIN_REPEATABLE_SHARE:
        advice = "If the run reads each sample more than once, keep it as it is before its first random transform."
        edit, setting, loader = None, "sample_cache=true", history.facts.loader
        saved = min(waited, 0.9 * share * (history.work.seconds if loader and loader.num_workers else waited))
    else:
        return finding
    return replace(finding, advice=advice, gain=gain_without(history, saved), edit=edit, setting=setting)


def _with_costliest_stage(finding: Finding, history: History, stages: list[InputStage]) -> Finding:
    if stages[0].time_share < MIN_LINE_SHARE:
        return finding
    stage, loader, seconds = stages[0], history.facts.loader, history.work.seconds
    waited = (finding.time_share or 0.0) * seconds
    # Workers that cannot keep up are at work all through the step, and not only while it waits.
    saved = min(waited, stage.time_share * (seconds if loader and loader.num_workers else waited))
    names_no_line = finding.location in (None, loader and loader.location)
    return replace(
        finding,
        message=f"{finding.message} The costliest stage is {stage.name}, with {stage.time_share:.0%} of the loading.",
        location=(names_no_line and stage.location) or finding.location,
        gain=finding.gain or gain_without(history, saved),
    )


class Workers(NamedTuple):
    count: int  # type: ignore[assignment]
    saved_seconds: float


def best_workers(history: History, cores: Cores) -> Workers:
    """The one number of workers that all advice gives, on the view that loading is work for a core."""
    loader, seconds = history.facts.loader, history.work.seconds
    now, waited = loader.num_workers if loader else 0, _data_seconds(history, history.measured)
    rest = max(seconds - waited, 1e-6)
    making = waited if now == 0 else seconds * min(now, cores.of_rank)
    least = max(rest, (rest * busy_threads(history) + making) / cores.of_rank)

    def with_up_to(most: int) -> Workers:
        # Enough workers make a batch, between them, in the time that a step then takes.
        count = min(most, max(now + 1, math.floor(making / least) + 1))
        return Workers(count, max(0.0, seconds - max(least, making / count)) if count > now else 0.0)

    # While the step waits, its own cores are idle too. But workers that share them slow it by more than their share.
    spare, shared = with_up_to(cores.spare), with_up_to(cores.of_rank)
    is_worth_sharing = seconds - spare.saved_seconds > MIN_GAIN_OF_SHARING * (seconds - shared.saved_seconds)
    return shared if is_worth_sharing or (now >= cores.of_rank and waited > seconds / 2) else spare


def _with_workers(cheaper: Cure, history: History, loader: Loader | None, waited: float) -> Cure:
    """Workers come first if the spare cores can end most of the wait, and second if they can shorten it."""
    if (cores := cores_of(history)) is None:
        return cheaper
    workers, saved = best_workers(history, cores)
    saved, now = min(saved, waited), loader.num_workers if loader else 0
    setting = f"loader_workers={workers}" if loader and not now else None  # A script keeps its own number.
    if saved >= 0.7 * waited and workers <= cores.spare:
        load = "Load" if loader else "Load through a DataLoader,"
        advice = f"{load} with {plural(workers, 'worker')}, for which there are spare cores."
        return Cure(advice, saved, f"DataLoader(..., num_workers={workers}, persistent_workers=True)", setting)
    each = " for each rank" if history.start.local_ranks > 1 else ""
    machine = f"{plural(cores.of_rank, 'core')}{each}"
    if (gain := gain_without(history, saved) or 1.0) < 1.05:
        more = "more workers" if now else "workers"
        return cheaper._replace(advice=f"{cheaper.advice} With {machine}, {more} help only if loading waits on I/O.")
    advice = f"{cheaper.advice} With {machine}, num_workers={workers} alone gives up to about {gain:.1f}×."
    return Cure(advice, max(saved, cheaper.saved_seconds), None, setting)


def _restarting_seconds(history: History) -> float:
    """The part of the wait that is for the training loader's workers to start, which has a finding of its own."""
    loader = history.facts.loader
    restarts = (each for each in restarts_of(history) if loader and loader.location in (None, each.record.location))
    return sum(each.lost_seconds for each in restarts if history.is_steady(each.record.step))


def _data_seconds(history: History, blocks: list[Block]) -> float:
    """The wait for data. Without laps, stack samples estimate the host's wait, which says nothing of a device's."""
    if "data" in history.phases:
        return phase_seconds(blocks).get("data", 0.0)
    if history.on_accelerator or history.work.seconds < 1:
        return 0.0
    sampled = sum(block.activities.get("loading", 0.0) for block in blocks)
    return min(sampled, 0.99 * Work.of(blocks).seconds)  # A sample stands for some time on either side of it.
