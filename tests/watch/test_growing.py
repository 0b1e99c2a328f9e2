"""Loader workers that restart or grow, and the variable behind a leak, on real loops: scripts/growing.py."""

import random
import re

import pytest

from stepwatch.analysis.diagnosis import diagnose
from stepwatch.analysis.history import load_histories, load_histories_as
from stepwatch.analysis.projection import ProjectedHistory
from stepwatch.analysis.timeseries import time_series_of
from stepwatch.records.environment import Environment
from stepwatch.records.loader_workers import GroupMemory, WorkerMemory, WorkerRestarts
from stepwatch.records.profile import Cut
from stepwatch.records.run import Run
from stepwatch.records.steplog import Block, Facts, Loader, Start, log_name
from stepwatch.records.training import Reading, Retention


@pytest.fixture(scope="module")
def growing(forked):
    return forked("growing.py")


def of_kind(kind, summary):
    return [finding for finding in summary["findings"] if finding["kind"] == kind]


@pytest.mark.parametrize(
    ("name", "advice", "edit"),
    [
        ("workers_for_each_epoch", "Keep the workers", "persistent_workers=True"),
        ("loader_for_each_epoch", "Make it once", "persistent_workers=True"),
        ("workers_for_each_step", "Make one before the loop", "next(batches)"),
    ],
)
def test_restarts_have_their_line_and_their_own_cure(growing, name, advice, edit):
    run = growing(name)
    (finding,) = of_kind("worker_restarts", run)
    assert finding["location"] == run["returned"]
    assert advice in finding["advice"] and edit in finding["edit"]
    assert not of_kind("stall", run)


def test_a_trainers_restarts_are_found_too(growing):
    assert of_kind("worker_restarts", growing("workers_for_each_epoch_of_a_trainer")["returned"])


@pytest.mark.parametrize(
    ("name", "words"),
    [("copy_on_read", "Captions.rows, a list of 160,000"), ("cache_in_workers", "allocate themselves")],
)
def test_copying_on_read_is_told_from_a_cache(growing, name, words):
    run = growing(name)
    (finding,) = of_kind("worker_memory", run)
    assert words in finding["message"] and finding["location"] == run["returned"]


@pytest.mark.parametrize("name", ["kept_workers", "rows_in_an_array"])
def test_the_cures_work(growing, name):
    run = growing(name)
    assert run["steps"] >= 40 and not of_kind("worker_restarts", run) + of_kind("worker_memory", run)


@pytest.mark.parametrize(
    ("name", "variable", "edit"),
    [
        ("running_sum_of_graphs", "total is", "total += loss.detach()"),
        ("list_inside_the_model", "seen['features']", None),
        ("buffer_inside_the_model", "model.1.0.mean is", None),
    ],
)
def test_a_leak_has_its_variable_and_line(growing, name, variable, edit):
    run = growing(name)
    (finding,) = of_kind("memory_growth", run)
    assert variable in finding["message"]
    assert (finding["location"], finding["edit"]) == (run["returned"], edit)


def steps(first, count, data=0.0, rest=0.1, **fields):
    seconds, phases = data + rest, {"data": count * data, "forward": count * rest}
    return Block(first=first, step_us=[round(seconds * 1e6)] * count, seconds=count * seconds, phases=phases, **fields)


def logged(folder, *records, cores=2):
    run = Run.create("watch", folder)
    environment = Environment(stepwatch="", python="", platform="", cpu="", cpu_cores=cores, device="cpu")
    run.append(log_name(0), Start(warmup=0, environment=environment), *records)
    return run


@pytest.mark.parametrize(("skipped_seconds", "shares"), [(10, [3 / 23]), (1000, [])])
def test_a_profile_weighs_a_restart_against_the_whole_epoch(tmp_path, skipped_seconds, shares):
    """A start of 3 s after 10 s of an epoch, which would have gone on for longer."""
    cut = Cut(
        step=100, is_training=True, batches=100, length=100 + 10 * skipped_seconds, skipped_seconds=skipped_seconds
    )
    place = {"location": "a.py:9", "made_at": "a.py:2", "is_new_loader": False, "follows_one_batch": False}
    restart = WorkerRestarts(step=100, workers=1, start_seconds=3, first_batch_seconds=0, **place)
    run = logged(tmp_path, steps(0, 100), cut, restart, steps(100, 1, data=3, stage="boundary"))
    findings = diagnose(load_histories_as(ProjectedHistory, run))
    assert [finding.time_share for finding in findings] == pytest.approx(shares, rel=0.03)


@pytest.mark.parametrize(
    ("private", "mapped", "is_found"),
    [
        (lambda step: 10 * step, lambda step: 0, True),
        (lambda step: 20 * min(step, 30), lambda step: 0, True),  # Copying ends with the first epoch.
        (lambda step: 900 * (step > 20), lambda step: 0, False),
        (lambda step: random.Random(step).choice([0, 150, 300]), lambda step: 0, False),
        (lambda step: 10 * step, lambda step: 10 * step, False),
    ],
)
def test_only_growth_that_stays_and_is_no_mapped_file_counts(tmp_path, private, mapped, is_found):
    def reading(step):
        sizes = {"private_bytes": (50 + private(step)) << 20, "mapped_bytes": mapped(step) << 20}
        return WorkerMemory(step=step, groups=[GroupMemory(group=0, workers=2, resident_bytes=2**31, **sizes)])

    run = logged(tmp_path, steps(0, 100), *map(reading, range(0, 100, 4)))
    assert [finding.kind for finding in diagnose(load_histories(run))] == ["worker_memory"] * is_found


@pytest.mark.parametrize(("busy_cores", "kinds"), [(1.2, ["oversubscribed"]), (0.05, [])])
def test_workers_that_sleep_are_not_blamed_for_a_busy_machine(tmp_path, busy_cores, kinds):
    readings = [Reading(step=step, seconds=step, starved_seconds=step / 2, threads=1) for step in (0, 100)]
    sizes = {"private_bytes": 1, "resident_bytes": 1, "mapped_bytes": 0}
    workers = WorkerMemory(step=90, groups=[GroupMemory(group=0, workers=4, busy_cores=busy_cores, **sizes)])
    run = logged(tmp_path, steps(0, 100), *readings, workers, Facts(loader=Loader(4, False, False)), cores=2)
    assert [each.kind for each in diagnose(load_histories(run))] == kinds


def test_the_chart_of_step_times_leaves_traced_steps_out(tmp_path):
    drawn = time_series_of(logged(tmp_path, steps(0, 20), steps(20, 10, stage="traced"), steps(30, 5)))
    assert [step for step, _ in drawn.step_seconds] == [*range(1, 21), *range(31, 36)]


@pytest.mark.parametrize(("has_graph", "kinds"), [(True, ["memory_growth"]), (False, [])])
def test_a_profilers_own_memory_hides_no_leak_and_makes_none(tmp_path, has_graph, kinds):
    """Detail steps take 200 MiB early on, and then 30 MiB leak."""
    blocks = [steps(0, 20), steps(20, 10, stage="traced"), steps(30, 300)]
    sizes = {step: 500 + min(10 * step, 300) + step // 10 for step in range(0, 330, 10)}
    readings = [Reading(step=step, seconds=step, host_memory_bytes=size << 20) for step, size in sizes.items()]
    kept = Retention(step=200, name="losses", length=200, has_graph=has_graph, location="a.py:9", source=None)
    assert [each.kind for each in diagnose(load_histories(logged(tmp_path, *blocks, *readings, kept)))] == kinds


@pytest.mark.parametrize(
    ("cores", "threads", "workers", "data", "begins", "advised"),
    [
        (16, 1, 0, 0.35, "Load with 4 workers", {4}),  # Four make a batch of 350 ms in less than the step's 100.
        (2, 1, 0, 0.9, "Make each sample cheaper", {2}),
        (2, 2, 0, 0.05, "Make each sample cheaper", set()),
        (1, 1, 0, 0.9, "Make each sample cheaper", set()),
        (2, 1, 8, 0.9, "Make each sample cheaper", {2}),
    ],
)
def test_all_advice_gives_one_number_of_workers_that_fits(tmp_path, cores, threads, workers, data, begins, advised):
    readings = [Reading(step=step, seconds=step, starved_seconds=step / 4, threads=threads) for step in (0, 100)]
    blocks = [steps(first, 20, data) for first in range(0, 100, 20)]
    run = logged(tmp_path, *blocks, *readings, Facts(loader=Loader(workers, False, False)), cores=cores)
    findings = diagnose(load_histories(run))
    assert next(each for each in findings if each.kind == "input_bound").advice.startswith(begins)
    assert (
        set(map(int, re.findall(r"workers=(\d+)", repr([(f.advice, f.edit, f.setting) for f in findings])))) == advised
    )
    assert not (workers and any(each.setting for each in findings))  # It would not replace the script's own number.
