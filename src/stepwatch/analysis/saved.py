"""Saved results of any kind, in one shape."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from stepwatch.analysis.training import summarize
from stepwatch.records import bench
from stepwatch.records.environment import Environment
from stepwatch.records.errors import UsageError
from stepwatch.records.files import read_text
from stepwatch.records.run import FORMAT_VERSION, MANIFEST, SUMMARY, Run, check_version
from stepwatch.records.settings import Settings
from stepwatch.records.tables import conditions_in_name, read_csv_table, read_json_table
from stepwatch.records.training import TrainingSummary

_SUFFIXES = (".csv", ".tsv", ".json", ".txt", ".xlsx", ".xls", ".ods")
_TRAINING_COMMANDS = ("watch", "fit", "meter")


@dataclass(frozen=True)
class Saved:
    label: str
    results: list[bench.BenchResult]
    conditions: dict[str, str]
    """Those that are known."""
    is_table: bool = False


def is_saved(word: object) -> bool:
    """Whether this names a saved run or table, there or not, and not a workload."""
    if not isinstance(word, str):
        return isinstance(word, os.PathLike)
    path = Path(word).expanduser()
    if word.lower().endswith(".py") or len(word) > 1000:
        return False
    if os.path.isfile(path / MANIFEST) or os.path.isfile(path):  # noqa: PTH113 (never raises for an odd name)
        return True
    return ":" not in word[2:] and (word.lower().endswith(_SUFFIXES) or ("/" in word and os.path.isdir(path.parent)))  # noqa: PTH112


def read_saved(path: Path) -> Saved:
    label, path = str(path), path.expanduser()
    if path.is_dir() or path.name == MANIFEST:
        run = Run.open(path if path.is_dir() else path.parent)
        if run.manifest.command in _TRAINING_COMMANDS:
            return _of_training(label, summarize(run))
        path = run.folder / SUMMARY
    if path.suffix.lower() in (".xlsx", ".xls", ".ods") and path.exists():
        raise UsageError(f"{path} is a workbook. Save its sheet as CSV.")
    text = read_text(path, "result file")
    if not text.lstrip().startswith(("{", "[")):
        return Saved(label, read_csv_table(text, path), conditions_in_name(path), is_table=True)
    try:
        value = msgspec.json.decode(text)
        if not (isinstance(value, dict) and "command" in value):
            return Saved(label, read_json_table(value, path), conditions_in_name(path), is_table=True)
        return _of_summary(label, value, path)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def _of_summary(label: str, fields: dict[str, Any], path: Path) -> Saved:
    check_version(fields.get("format_version"), FORMAT_VERSION, path)
    if fields["command"] in _TRAINING_COMMANDS:
        return _of_training(label, msgspec.convert(fields, TrainingSummary))
    if fields["command"] != "bench":
        raise UsageError(f"{label} is a run of {fields['command']}. Compare runs of bench, watch, fit or a Meter.")
    summary = msgspec.convert(fields, bench.Summary)
    settings = {
        name: str(value) for name, value in (asdict(Settings()) | summary.settings).items() if name != "tuned_on"
    }
    return Saved(label, summary.results, settings | _conditions(summary.environment))


def _of_training(label: str, summary: TrainingSummary) -> Saved:
    ranks = max(1, len(summary.ranks))
    rates = summary.samples_per_sec, summary.steps_per_sec
    result = bench.BenchResult(
        workload=label,
        mode="train",
        ranks=ranks,
        batch_size=round(rates[0] / rates[1] / ranks) if rates[0] and rates[1] else None,
        samples_per_sec=summary.samples_per_sec,
        peak_memory_bytes=summary.peak_memory_bytes,
        repeats=1,  # Its own interval is over steps, and says nothing of how two processes differ.
    )
    return Saved(label, [result], _conditions(summary.environment) | {"ranks": str(ranks)})


def _conditions(environment: Environment | None) -> dict[str, str]:
    if environment is None:
        return {}
    known = {
        "device": environment.device_name or environment.device,
        "cpu": environment.cpu if environment.device != "cpu" else None,
        "cores": environment.cpu_cores,
        "threads": environment.threads,
        "torch": environment.torch,
        "python": environment.python,
        **environment.libraries,
    }
    return {name: str(value) for name, value in known.items() if value is not None}
