"""A profile: one screen for a terminal, and every table for a report."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from statistics import median
from typing import NamedTuple

from rich.console import Console

from stepwatch.records.files import shown
from stepwatch.records.formatting import (
    UNKNOWN,
    aligned,
    duration,
    duration_ms,
    flop_rate,
    percent,
    plural,
    quantity,
    size,
)
from stepwatch.records.profile import ModuleCost, ProfileSummary
from stepwatch.views.containment import containment_lines
from stepwatch.views.document import Code, Column, DocumentBlock, Headline, Section, Shares, Table, table_of
from stepwatch.views.training import print_blocks, training_blocks

LAYER_ROWS = 6
REPORT_ROWS = 60
CHART_ROWS = 15
LISTED = 5
MOST_NUMBERS_SPELT = 3
LEAST_SHARE = 0.02
OUTLIER_FACTOR = 2.0
LEAST_OUTLIER_SHARE = 0.1

Row = tuple[str, str]


class Layer(NamedTuple):
    """A module, or modules of one class whose names differ only in their numbers."""

    name: str
    members: list[ModuleCost]

    def total(self, field: str) -> float:
        return sum(getattr(member, field) or 0 for member in self.members)

    @property
    def kind(self) -> str:
        return self.members[0].kind + (f" ×{len(self.members)}" if len(self.members) > 1 else "")

    @property
    def flops_per_sec(self) -> float | None:
        flops = sum((each.flops_per_sec or 0) * each.time_share for each in self.members)
        return flops / self.total("time_share") if flops else None


def folded(modules: Sequence[ModuleCost]) -> list[Layer]:
    """Repeated blocks as one layer, the costliest first. One that is far slower than its like stands alone."""
    alike = defaultdict(list)
    for module in modules:
        alike[re.sub(r"\d+", "*", module.name), module.kind].append(module)
    layers = []
    for members in alike.values():
        members = sorted(members, key=lambda member: -member.time_share)
        while len(members) > 1 and members[0].time_share > max(
            LEAST_OUTLIER_SHARE, OUTLIER_FACTOR * median(member.time_share for member in members[1:])
        ):
            layers.append(members[:1])
            members = members[1:]
        layers.append(members)
    return sorted((Layer(_name_of(each), each) for each in layers), key=lambda layer: -layer.total("time_share"))


def _name_of(members: list[ModuleCost]) -> str:
    parts = zip(*(re.split(r"(\d+)", member.name) for member in members), strict=True)
    return "".join(_any_of(set(each)) for each in parts) or "(the model itself)"


def _any_of(parts: set[str]) -> str:
    """One part of a name, or the numbers that stand there: a few spelt out, or else a star."""
    if len(parts) == 1:
        return parts.pop()
    return "{" + ",".join(sorted(parts, key=int)) + "}" if len(parts) <= MOST_NUMBERS_SPELT else "*"


def profile_blocks(summary: ProfileSummary) -> list[DocumentBlock]:
    """What the command prints."""
    failure: list[DocumentBlock] = []
    if summary.error:
        failure = [Code(summary.traceback or ""), Headline(f"It failed: {summary.error}")]
    blocks = training_blocks(summary, _rows(summary)) if summary.steps or not failure else [summary.notes[1:]]
    return [*blocks, containment_lines(summary.containment, summary.discarded_writes), *failure]


def print_profile(summary: ProfileSummary, console: Console) -> None:
    saved = (
        [f"Every table: stepwatch report {shown(Path(summary.folder))} --html profile.html"] if summary.folder else []
    )
    print_blocks([*profile_blocks(summary), saved if summary.steps else []], console)


def _rows(summary: ProfileSummary) -> list[Row]:
    layers = [layer for layer in folded(summary.modules)[:LAYER_ROWS] if layer.total("time_share") >= LEAST_SHARE]
    cells = [
        [
            f"{layer.total('time_share'):.0%}",
            layer.name,
            layer.kind,
            f"forward {duration_ms(layer.total('forward_ms'))}",
            f"backward {duration_ms(layer.total('backward_ms'))}",
            _of_peak(layer, summary),
        ]
        for layer in layers
    ]
    rows = [("" if index else "Layers", text) for index, text in enumerate(aligned(cells, left=range(1, 6)))]
    listed = {
        "Operators": _shares([(each.name.removeprefix("aten::"), each.time_share) for each in summary.operators]),
        "Compiled": _compiled(summary),
        "Loader": _shares([(stage.name, stage.time_share) for stage in summary.input_stages]),
        "Tensors": ", ".join(f"{name} {size(amount)}" for name, amount in _memory(summary).items() if amount),
        "Start-up": _startup(summary),
    }
    return rows + [(label, text) for label, text in listed.items() if text]


def _of_peak(layer: Layer, summary: ProfileSummary) -> str:
    if layer.flops_per_sec and summary.peak_flops_per_sec:
        return f"{percent(layer.flops_per_sec / summary.peak_flops_per_sec)} of peak"
    return flop_rate(layer.flops_per_sec) if layer.flops_per_sec else ""


def _shares(named: list[tuple[str, float]]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in named[:LISTED] if share >= LEAST_SHARE)


def _compiled(summary: ProfileSummary) -> str:
    if not (summary.compiled_regions or summary.graph_breaks):
        return ""
    text = f"{plural(len(summary.compiled_regions), 'region')}, {plural(len(summary.graph_breaks), 'graph break')}"
    places = list(dict.fromkeys(_place(each.location) for each in summary.graph_breaks if each.location))
    return f"{text}, at {', '.join(places[:LISTED])}" if places else text


def _memory(summary: ProfileSummary) -> dict[str, int | None]:
    memory = summary.memory
    return {
        "parameters": memory.parameters_bytes,
        "gradients": memory.gradients_bytes,
        "optimizer": memory.optimizer_bytes,
        "activations": memory.activations_bytes,
        "loader workers": memory.workers_bytes,
    }


def _startup(summary: ProfileSummary) -> str:
    parts = [
        f"import {each.name} {duration(each.time_sec)}" for each in summary.startup_imports[:3] if each.time_sec > 0.1
    ]
    others = [line for line in summary.startup_lines if not re.match(r"(import|from) ", line.source or "")]
    parts += [f"{_place(line.location)} {line.time_share:.0%}" for line in others[:2] if line.time_share >= 0.1]
    return ", ".join(parts)


def _place(location: str | None) -> str:
    return PurePath(location).name if location else UNKNOWN


def profile_tables(summary: ProfileSummary) -> list[DocumentBlock]:
    """What only a report has room for."""
    sections: dict[str, list[DocumentBlock]] = {
        "Layers": _layer_blocks(summary) if summary.modules else [],
        "Operators": [_operator_table(summary)] if summary.operators else [],
        "Compiled regions": [_region_table(summary)] if summary.compiled_regions else [],
        "Graph breaks": [_break_table(summary)] if summary.graph_breaks else [],
        "The loader": _loader_blocks(summary) if summary.input_stages else [],
        "Memory": _memory_blocks(summary) if any(_memory(summary).values()) else [],
        "Start-up": _startup_blocks(summary) if summary.startup_lines or summary.startup_imports else [],
    }
    return [block for title, blocks in sections.items() if blocks for block in (Section(title), *blocks)]


def _layer_blocks(summary: ProfileSummary) -> list[DocumentBlock]:
    layers, peak = folded(summary.modules), summary.peak_flops_per_sec
    columns: list[Column[Layer]] = [
        ("Layer", lambda layer: layer.name),
        ("Class", lambda layer: layer.kind),
        ("Of a step", lambda layer: percent(layer.total("time_share"))),
        ("Forward", lambda layer: duration_ms(layer.total("forward_ms"))),
        ("Backward", lambda layer: duration_ms(layer.total("backward_ms"))),
        ("Compute", lambda layer: flop_rate(layer.flops_per_sec)),
        ("Of peak", lambda layer: percent(layer.flops_per_sec / peak if layer.flops_per_sec and peak else None)),
        ("Parameters", lambda layer: quantity(layer.total("parameters") or None, billion="B")),
        ("Activations", lambda layer: size(layer.total("saved_bytes") or None)),
    ]
    bars = [
        (f"{layer.name}: {layer.kind}", {"forward": layer.total("forward_ms"), "backward": layer.total("backward_ms")})
        for layer in layers[:CHART_ROWS]
    ]
    remarks = ["Each time is a module's own in one step, without its children's."]
    if any("*" in layer.name for layer in layers[:REPORT_ROWS]):
        remarks.append("A * stands for several numbers.")
    if len(layers) > REPORT_ROWS:
        remarks.append(f"summary.json has the {len(layers) - REPORT_ROWS:,} cheaper layers too.")
    return [Shares("Time in a step", bars, duration_ms), table_of(columns, layers[:REPORT_ROWS]), remarks]


def _operator_table(summary: ProfileSummary) -> Table:
    rows = [[each.name, percent(each.time_share), f"{round(each.calls_per_step, 1):,g}"] for each in summary.operators]
    return Table([["Operator", "Of all operators' time", "Calls a step"], *rows[:CHART_ROWS]])


def _region_table(summary: ProfileSummary) -> Table:
    rows = [
        [each.function, _place(each.location), str(each.operators or UNKNOWN), duration_ms(each.forward_ms)]
        for each in summary.compiled_regions[:REPORT_ROWS]
    ]
    return Table([["Function", "Line", "Operators", "Forward, on the host"], *rows], left=(0, 1))


def _break_table(summary: ProfileSummary) -> Table:
    rows = [[_place(each.location), each.reason] for each in summary.graph_breaks[:REPORT_ROWS]]
    return Table([["Line", "Reason"], *rows], left=(0, 1))


def _loader_blocks(summary: ProfileSummary) -> list[DocumentBlock]:
    stages = summary.input_stages[:REPORT_ROWS]
    bars = [(stage.name, {"data": stage.time_share}) for stage in stages[:CHART_ROWS]]
    rows = [[stage.name, _place(stage.location), percent(stage.time_share)] for stage in stages]
    return [
        Shares("Share of the loading work, in workers or not", bars, percent),
        Table([["Stage", "Line", "Share"], *rows], left=(0, 1)),
    ]


def _memory_blocks(summary: ProfileSummary) -> list[DocumentBlock]:
    parts = {name: amount for name, amount in _memory(summary).items() if amount}
    layers = sorted(folded(summary.modules), key=lambda layer: -layer.total("saved_bytes"))[:CHART_ROWS]
    saved = [
        (f"{layer.name}: {layer.kind}", {"activations": layer.total("saved_bytes")})
        for layer in layers
        if layer.total("saved_bytes")
    ]
    return [
        Shares("What training keeps", [("first rank", parts)], size),
        Table([["Part", "Size"], *([name, size(amount)] for name, amount in parts.items())]),
        Shares("Activations, by the layer that saved them", saved, size) if saved else [],
    ]


def _startup_blocks(summary: ProfileSummary) -> list[DocumentBlock]:
    imports = [[each.name, duration(each.time_sec)] for each in summary.startup_imports[:CHART_ROWS]]
    lines = [
        [_place(each.location), each.source or "", percent(each.time_share)]
        for each in summary.startup_lines[:CHART_ROWS]
    ]
    return [
        Table([["Import, with all that it imports", "Time"], *imports]) if imports else [],
        Table([["Line", "Code", "Of start-up"], *lines], left=(0, 1)) if lines else [],
    ]
