"""A report: the answer in a sentence, the evidence with its charts, then the environment and the command."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

from msgspec.structs import replace

from stepwatch.analysis.load import AnySummary, Opened
from stepwatch.analysis.timeseries import TimeSeries
from stepwatch.records import bench, compare, tune
from stepwatch.records.bench import BenchResult
from stepwatch.records.environment import Environment
from stepwatch.records.files import shown
from stepwatch.records.formatting import duration, duration_ms, number, percent, size
from stepwatch.records.options import split_at_script
from stepwatch.records.profile import ProfileSummary
from stepwatch.records.steplog import PHASES
from stepwatch.records.timm.tables import TimmTable
from stepwatch.records.training import TrainingSummary
from stepwatch.views.bench import bench_answer, bench_blocks, table_blocks
from stepwatch.views.compare import compare_blocks, interval, speedup
from stepwatch.views.document import (
    Chart,
    Code,
    DocumentBlock,
    Estimate,
    Estimates,
    Headline,
    Listing,
    Picture,
    Plot,
    Section,
    Series,
    Shares,
    Table,
)
from stepwatch.views.profile import profile_blocks, profile_tables
from stepwatch.views.training import training_blocks
from stepwatch.views.tune import distinct_levels, for_the_job, tune_blocks

_MOST_BARS = 24
_MOST_NAMED_SERIES = 8
_MIB, _GIB = 2**20, 2**30


def summary_blocks(summary: AnySummary, logged: TimeSeries | None = None) -> list[DocumentBlock]:
    """What a summary's command prints, with charts after the opening lines."""
    if isinstance(summary, TimmTable):
        return [*bench_charts(summary.results), *table_blocks(summary)]
    if isinstance(summary, bench.Summary):
        return [*bench_charts(summary.results), *bench_blocks(summary)]
    if isinstance(summary, compare.Summary):
        blocks, charts = compare_blocks(summary), compare_charts(summary)
    elif isinstance(summary, tune.Summary):
        blocks, charts = tune_blocks(summary), tune_charts(summary)
    elif isinstance(summary, ProfileSummary):
        blocks, charts = profile_blocks(summary), training_charts(summary, logged)
    else:
        blocks, charts = training_blocks(summary), training_charts(summary, logged)
    opening = next((index for index, block in enumerate(blocks) if isinstance(block, Table)), len(blocks))
    if isinstance(summary, compare.Summary):  # Its first table says what the letters stand for.
        opening += 1
    return [*blocks[:opening], *charts, *blocks[opening:], logged.notes if logged else []]


def answer_of(summary: AnySummary) -> str:
    if isinstance(summary, bench.Summary | TimmTable):
        return bench_answer(summary.results) + ("" if getattr(summary, "complete", True) else " It has not finished.")
    return next(block.text for block in summary_blocks(summary) if isinstance(block, Headline))


def report_blocks(runs: Sequence[tuple[Opened, TimeSeries | None]]) -> list[DocumentBlock]:
    blocks: list[DocumentBlock] = []
    if len(runs) > 1:
        answers = [[each.label, answer_of(each.summary)] for each, _ in runs]
        blocks.append(Table([["Run", "Answer"], *answers], left=(0, 1)))
    for opened, logged in runs:
        summary, manifest = opened.summary, opened.run and opened.run.manifest
        started = f", {manifest.started[:16].replace('T', ' ')} UTC" if manifest else ""
        command = shlex.join(["stepwatch", *_repeatable(manifest.arguments)]) if manifest and manifest.arguments else ""
        shortened = f": {shorten(command, 80, placeholder=' ...')}" if command else ""
        blocks.append(Section(f"{opened.label}{started}{shortened}"))
        blocks += [Headline(answer_of(summary))] if isinstance(summary, bench.Summary | TimmTable) else []
        blocks += summary_blocks(summary, logged)
        blocks += _listings(logged) if logged else []
        blocks += profile_tables(summary) if isinstance(summary, ProfileSummary) else []
        if not isinstance(summary, TimmTable) and summary.environment and getattr(summary, "method", "") != "saved":
            blocks.append(_environment(summary.environment))
        blocks += [Code(command)] if command else []
    return blocks


def _listings(logged: TimeSeries) -> list[Listing]:
    return [
        Listing(f"{shown(Path(file))}: {percent(sum(line.own_share for line in lines))} of the loop", lines)
        for file, lines in logged.source.items()
    ]


def _repeatable(arguments: list[str]) -> list[str]:
    """The arguments less our own --out, whose folder is now taken."""
    if arguments[0] in ("bench", "fit"):
        arguments = [word for word in arguments if word != "--resume"]
    for index, word in enumerate(split_at_script(arguments)[0]):
        if word == "--out" or word.startswith("--out="):
            return arguments[:index] + arguments[index + (2 if word == "--out" else 1) :]
    return arguments


def _environment(environment: Environment) -> Table:
    memory = environment.device_memory_bytes
    device = f"{environment.hardware}, {size(memory)}" if memory else environment.hardware
    versions = {"torch": environment.torch, **environment.libraries}
    versions |= {"Python": environment.python, "Stepwatch": environment.stepwatch}
    rows = {
        "Device": None if environment.device in (None, "cpu") else device,
        "Host": f"{replace(environment, device=None).hardware}, {size(environment.host_memory_bytes)}",
        "Threads": environment.threads,
        "System": environment.platform,
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
    }
    return Table([["Environment", ""], *([name, str(value)] for name, value in rows.items() if value)], left=(0, 1))


def training_charts(summary: TrainingSummary, logged: TimeSeries | None) -> list[Chart]:
    logged = logged or TimeSeries()
    times = sorted(seconds for _, seconds in logged.step_seconds)
    slowest = max([*times, *(high for *_, high in logged.step_ranges)], default=0)
    charts: list[Chart] = [
        Plot(
            "Step time",
            "step",
            [
                Series("mean" if logged.step_ranges else "step", logged.step_seconds),
                Series("stall, or a far slower step", logged.stalls, as_dots=True, is_alarm=True),
            ],
            _tick_time,
            log_y=bool(times) and slowest > 10 * times[len(times) // 2],
            range_of=logged.step_ranges,
            warm_up_until=logged.warm_up_until,
        )
    ]
    if any(summary.phase_share.get(name) is not None for name in PHASES[:-1]):
        named = {finding.rank for finding in summary.findings}
        ranks = [
            (f"rank {rank.rank}", rank.phase_share)
            for rank in summary.ranks
            if rank.rank < _MOST_BARS or rank.rank in named
        ]
        bars = ranks if len(ranks) > 1 else [("step", summary.phase_share)]
        charts.append(Shares("Where the time goes", bars, percent))
    memory = [Series(f"rank {rank}", points) for rank, points in logged.memory_bytes.items() if len(points) > 1]
    most = max((value for series in memory for _, value in series.points), default=0)
    on_host = summary.environment is None or summary.environment.device == "cpu"
    title = "Host memory, without mapped files" if on_host else "Device memory"
    charts.append(Plot(title, "step", memory, _tick_size, y_unit=_GIB if most > 2 * _GIB else _MIB))
    for name in logged.training | logged.validation:
        sides = {"training, running average": logged.training, "validation": logged.validation}
        curves = [Series(side, values.get(name, [])) for side, values in sides.items()]
        is_shared = all(each.points for each in curves)
        title = name if is_shared else f"{name} ({next(each.name for each in curves if each.points)})"
        charts.append(Plot(title, "step", curves, lambda value: f"{value:.4g}", from_zero=False, is_small=True))
    for name, points in logged.losses.items():
        curve = [Series("", points)]
        charts.append(Plot(name, "step", curve, lambda y: f"{y:.4g}", from_zero=False, is_small=len(logged.losses) > 1))
    return charts + [Picture(*picture) for picture in logged.pictures]


def bench_charts(results: Sequence[BenchResult]) -> list[Chart]:
    charts: list[Chart] = []
    names = list(dict.fromkeys(result.workload for result in results if result.samples_per_sec))
    for mode in ("inference", "train"):
        timed = [result for result in results if result.mode == mode and result.samples_per_sec]
        timed.sort(key=lambda result: -(result.samples_per_sec or 0))
        if len(timed) > 1:
            charts.append(_speed_against_size(timed, mode.capitalize(), names))
        if 1 < len(timed) <= _MOST_BARS:
            rows = [_rate_estimate(result) for result in timed]
            charts.append(Estimates(f"{mode.capitalize()}: samples/s, with any 95% intervals", rows, reference=0))
        if mode == "train" and len(timed) <= _MOST_BARS:
            charts.append(_phases([(_name(result), result) for result in timed]))
    return charts


def compare_charts(summary: compare.Summary) -> list[Chart]:
    rows = summary.models
    if len(rows) > _MOST_BARS:
        points = [(row.samples_per_sec[0], row.speedup or 1) for row in rows]
        labels = [f"{row.model}: {speedup(row)}" for row in rows]
        dots = Series("", points, as_dots=True, labels=labels)
        title = "B's throughput over A's, by model"
        return [Plot(title, "samples/s in A", [dots], lambda y: f"{y:g}×", log_x=True, log_y=True)]
    labels = [row.model for row in rows] + [f"{each.arm} against A" for each in summary.comparisons]
    estimates = [_estimate(label, change) for label, change in zip(labels, [*rows, *summary.comparisons], strict=True)]
    title = f"Throughput over A's: the line is 1×, and the band is the {summary.margin_percent:g}% margin"
    arms = [(arm.letter, arm.result) for arm in summary.arms if arm.result and summary.mode == "train"]
    return [Estimates(title, estimates, margin=summary.margin_percent / 100), _phases(arms)]


def tune_charts(summary: tune.Summary) -> list[Chart]:
    gains = [
        Estimate(each.option, each.speedup, None, None, f"{each.speedup:.2f}×")
        for each in summary.gains
        if each.speedup
    ]
    if len(gains) < len(summary.gains):  # Those that were not timed alone may give the most.
        gains = []
    levels = [_estimate(best.level, for_the_job(best)) for best in distinct_levels(summary)]
    return [
        *_before_and_after(summary),
        Estimates("The whole job's speed-up at each level: the line is 1×", levels),
        Estimates("What each option gives, roughly: the line is 1×", gains),
    ]


def _before_and_after(summary: tune.Summary) -> list[Chart]:
    def bars(title: str, before: float, after: float) -> Shares:
        return Shares(title, [("As written", {"as written": before}), ("Tuned", {"tuned": after})], duration)

    charts: list[Chart] = []
    if (job := summary.job) is not None and summary.gains:
        title = f"The whole job of {job.steps:,} steps, scaled from rehearsals"
        charts.append(bars(title, job.baseline_sec, job.baseline_sec - job.saved_sec))
    if summary.gains and summary.baseline and summary.baseline.step_time_ms and summary.step_time_ms:
        charts.append(bars("A steady step", summary.baseline.step_time_ms / 1000, summary.step_time_ms / 1000))
    return charts


def _speed_against_size(results: Sequence[BenchResult], mode: str, names: Sequence[str]) -> Plot:
    """Speed against memory or parameters. `names` holds the workloads of all modes, so that each keeps its colour."""
    by_memory = all(result.peak_memory_bytes for result in results)
    groups: dict[str, list[tuple[float, BenchResult]]] = defaultdict(list)
    is_named = len(names) <= _MOST_NAMED_SERIES
    for result in sorted(results, key=lambda result: result.batch_size or 0):
        if across := result.peak_memory_bytes if by_memory else result.parameters:
            groups[result.workload if is_named else ""].append((across, result))
    series = [
        Series(
            name,
            [(across, result.samples_per_sec or 0) for across, result in group],
            as_dots=not (is_named and by_memory),
            labels=[f"{_name(result)}: {number(result.samples_per_sec)} samples/s" for _, result in group],
            colour=names.index(name) if is_named else None,
        )
        for name, group in groups.items()
    ]
    spell_rate, what = lambda rate: f"{rate:,.10g}", "peak memory" if by_memory else "parameters"
    spell_x = _tick_size if by_memory else lambda count: f"{count / 1e6:g} M"
    most = max((result.peak_memory_bytes or 0) for result in results)
    unit = 1 if not by_memory else _GIB if most > 2 * _GIB else _MIB
    title = f"{mode}: samples/s against {what}"
    return Plot(title, what, series, spell_rate, spell_x, x_unit=unit, log_x=not by_memory, log_y=not is_named)


def _phases(results: Sequence[tuple[str, BenchResult]]) -> Shares:
    rows = []
    for label, result in results:
        parts = {"data": None, **{name: getattr(result, f"{name}_ms") for name in PHASES[1:-1]}}
        if parts["forward"] is not None and result.step_time_ms:
            rows.append((label, parts | {"other": max(0.0, result.step_time_ms - sum(filter(None, parts.values())))}))
    return Shares("Where a training step goes", rows, duration_ms)


def _rate_estimate(result: BenchResult) -> Estimate:
    rate = result.samples_per_sec or 0
    return Estimate(_name(result), rate, result.samples_per_sec_low, result.samples_per_sec_high, number(rate))


def _estimate(label: str, change: compare.Change) -> Estimate:
    text = speedup(change) + ("" if change.speedup_low is None else f" ({interval(change)})")
    return Estimate(label, change.speedup or 1, change.speedup_low, change.speedup_high, text)


def _name(result: BenchResult) -> str:
    return f"{result.workload}, batch {result.batch_size}" if result.batch_size else result.workload


def _tick_time(seconds: float) -> str:
    scale, unit = next((each for each in ((1, "s"), (1e-3, "ms")) if seconds >= each[0] * 0.999), (1e-6, "µs"))
    return f"{seconds / scale:.4g} {unit}" if seconds else "0"


def _tick_size(byte_count: float) -> str:
    is_round = byte_count and not byte_count % (_GIB / 2)
    return f"{byte_count / _GIB:g} GiB" if is_round else f"{byte_count / _MIB:,.6g} MiB"
