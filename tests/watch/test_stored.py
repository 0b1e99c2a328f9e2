"""A run as version 1 of its formats stored it must go on opening, and giving the same figures."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import stepwatch as sw
from stepwatch.analysis.training import summarize
from stepwatch.records.run import Run, as_stored
from stepwatch.records.steplog import LogReader
from stepwatch.records.training import TrainingSummary

SAMPLE = Path(__file__).parents[1] / "samples/watch-v1"


def holds(found, stored):
    """Whether all that was stored is there. Later versions may add keys."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def test_the_summary_and_every_kind_of_record_open_whole():
    stored = json.loads((SAMPLE / "summary.json").read_text())
    assert holds(as_stored(msgspec.convert(stored, TrainingSummary)), stored)
    lines = [json.loads(line) for line in (SAMPLE / "rank-0.jsonl").read_text().splitlines()]
    assert {line["type"] for line in lines} == {"start", "steps", "reading", "compilation", "facts", "tail"}
    assert holds(as_stored(LogReader(SAMPLE, 0).read()), lines)


def test_the_log_alone_gives_the_stored_figures():
    stored, found = json.loads((SAMPLE / "summary.json").read_text()), as_stored(summarize(Run.open(SAMPLE)))
    assert (found["steps"], found["samples"], found["complete"]) == (8, 30, True)
    for key in ("samples_per_sec", "phase_share", "step_time_median_ms", "time"):
        assert found[key] == pytest.approx(stored[key])
    assert [(each["kind"], each["location"]) for each in found["findings"]] == [("input_bound", "/project/train.py:7")]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [('"format_version":1', '"format_version":2', "Upgrade"), ('"first":0', '"first":"0"', "damaged")],
)
def test_a_newer_or_damaged_log_is_refused(tmp_path, old, new, words):
    log = shutil.copytree(SAMPLE, tmp_path / "run") / "rank-0.jsonl"
    log.write_text(log.read_text().replace(old, new))
    with pytest.raises(sw.UsageError, match=words):
        summarize(Run.open(log.parent))
