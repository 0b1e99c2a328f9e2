"""Rehearsals of real scripts, and the arithmetic that scales them to the whole job."""

import random
import runpy
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from arms import set_step_seconds
from tqdm import tqdm, trange

from stepwatch.analysis.job import check_losses, costs_of, job_seconds, pays_from
from stepwatch.experiments.tune import api, evidence, search_space
from stepwatch.experiments.tune.search_space import Option
from stepwatch.measure.job_length import job_length
from stepwatch.records.job import JobCosts, Rehearsed
from stepwatch.transforms.loading.shared import Ledger
from stepwatch.transforms.loading.store import Store

JOB = Path(__file__).with_name("job.py")
approx = pytest.approx


@pytest.fixture
def run(stepwatch_command, monkeypatch):
    monkeypatch.setattr(api, "_MOST_CONFIRMING_SHARE", 0.001)
    monkeypatch.setattr(evidence, "_EPOCH_STEPS", (10, 10))
    return lambda *words: stepwatch_command("tune", "--budget", 300, *words)


def test_workers_that_lose_a_data_sets_own_cache_are_not_saved(run, monkeypatch):
    workers = Option("workers", "exact", lambda now: [{"loader_workers": 2}], gain=lambda now: 2)
    monkeypatch.setattr("stepwatch.experiments.tune.search_space.OPTIONS", [workers])
    summary = run(JOB, "keeps").summary
    assert [trial["outcome"] for trial in summary["trials"]] == ["no_gain"] and summary["job_speedup"] == 1
    assert summary["job"]["steps"] == approx(30 * 1001) and summary["job"]["length_source"].startswith("from job.py")
    assert summary["job"]["baseline_sec"] > (2001 + 600) * 0.02 + 30 * 0.1
    assert Path(summary["folder"], "profile/summary.json").exists()


def test_what_the_first_steps_take_beyond_the_others_is_part_of_the_job(run, only):
    only()
    summary = run("--try=--quiet", "--job-steps", 25, JOB, "warms").summary
    assert summary["baseline"]["step_time_ms"] < 40  # So 25 steps alone would take under a second.
    assert summary["job"]["baseline_sec"] > 25 * 0.02 + 0.49 and summary["job_speedup"] < 2.2


def test_no_trial_is_spent_on_a_cache_for_samples_that_are_read_once(run, priced, monkeypatch):
    (cache,) = (each for each in search_space.OPTIONS if each.name == "sample cache")
    monkeypatch.setattr(search_space, "OPTIONS", [cache])
    summary = run(JOB.with_name("script.py"), "waits", "short").summary
    assert (summary["skipped"], summary["trials"]) == (["sample cache"], [])


@pytest.mark.parametrize("length", ["many", "once"])
def test_a_setting_that_breaks_the_code_after_an_epoch_is_not_saved(run, only, priced, length):
    only("layout")
    outcome = run(JOB, "views", length)
    assert [trial["outcome"] for trial in outcome.summary["trials"]] == ["failed"] and "view" in outcome.out
    assert outcome.status == 0 and not outcome.summary["settings"]["channels_last"] and not Path("filters.pt").exists()


def test_a_script_that_needs_all_its_evaluation_gets_it(run, only, priced):
    only("layout")
    summary = run(JOB, "insists").summary
    assert summary["job_speedup"] == approx(2) and "evaluation ended early" in summary["notes"][0]
    assert summary["job"]["rehearsed_boundaries"] == 2


def test_steps_are_timed_though_a_loss_scaler_skips_as_many_as_a_rehearsal_has(run, only, priced):
    only("layout")
    summary = run(JOB, "overflows").summary
    assert summary["job_speedup"] == approx(2) and summary["job"]["rehearsed_steps"] > 30


def test_a_scripts_flags_are_under_the_same_check(run, only, monkeypatch):
    only()
    set_step_seconds(monkeypatch, lambda spec: 0.08 / 2 ** (len(spec.script.command) - 2))
    outcome = run("--try=--quiet", "--try=--steep", "--try", "--large", JOB)
    assert [trial["outcome"] for trial in outcome.summary["trials"]] == ["faster", "wrong", "wrong"]
    assert (outcome.summary["arguments"], outcome.summary["numerics"]) == (["--quiet"], "exact")
    assert f"{JOB} --quiet" in outcome.out and "2 new epochs" in outcome.out


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--try=-j", "demo:mlp"], "this is a workload"),
        (["--try='open", JOB], "closing quote"),
        (["--job-steps", 0, JOB], "--job-steps must be"),
        (["--resume", "--out", Path(__file__).parents[1] / "samples/watch-v1", JOB], "another command line"),
    ],
)
def test_wrong_input(run, words, complaint):
    outcome = run(*words)
    assert outcome.status == 2 and complaint in outcome.err


@pytest.mark.parametrize(
    ("source", "epochs", "steps"),
    [
        ("for epoch in range(1, args.epochs + 1):\n for batch in batches: step()", 7, None),
        ("for epoch in range(3):\n for start in range(0, len(batches), 2): step()", None, 6),
        ("def train():\n for number, batch in enumerate(batches): step()\nfor epoch in trange(5): train()", 5, None),
        ("bar = tqdm(range(config['steps']))\nfor number in bar: step()", None, 40),
        ("for batch in batches: step()", 1, None),
        ("max_iters = 600\nwhile True:\n step()\n break", None, 600),
        ("while True:\n step()\n break", None, None),
        ("for turn in range(80):\n if turn % 8 == 7: step()", None, None),
        ("n = 100\ndef train(n):\n for turn in range(n): step()\ntrain(5)", None, 5),
        ("for epoch in batches:\n for batch in batches: step()", None, None),
        ("for epoch in range(launch()):\n for batch in batches: step()", None, None),
    ],
)
@pytest.mark.parametrize("in_trial", [False, True])
def test_a_jobs_length_is_read_off_its_loops(tmp_path, monkeypatch, source, epochs, steps, in_trial):
    script, found, launches = tmp_path / "train.py", [], []
    script.write_text(source)
    monkeypatch.setattr("stepwatch.measure.job_length.owner_of", lambda file: "user" if file == str(script) else "")
    names = {"args": Namespace(epochs=7), "config": {"steps": 40}, "batches": [1, 2, 3, 4], "tqdm": tqdm}
    names |= {
        "trange": trange,
        "step": lambda: found.append(job_length(in_trial=in_trial)),
        "launch": lambda: launches.append(1) or 1,
    }
    runpy.run_path(str(script), names)
    assert (found[0] and found[0].epochs, found[0] and found[0].steps) == (epochs, steps) and len(launches) <= 1


def test_outside_a_trial_none_of_the_scripts_code_is_run_to_find_its_length():
    calls = []

    class Job:
        epochs = property(lambda self: calls.append("epochs") or 1)

        def __len__(self):
            return calls.append("len") or 1

        def __getitem__(self, key):
            return calls.append("item") or 1

    job = Job()
    for _ in range(job.epochs):
        for _ in range(len(job)):
            for _ in range(job["steps"]):
                length = job_length(in_trial=False)
    assert length is None and calls == ["epochs", "len", "item"]


def test_a_rehearsal_scaled_up_is_the_job_that_it_was_cut_from():
    draw = random.Random(0)
    for _ in range(100):
        first, later, boundary, later_boundary = (draw.uniform(0.01, 1) for _ in range(4))
        cut, length, epochs, lead = draw.randint(20, 30), draw.randint(30, 500), draw.randint(1, 9), draw.randint(2, 4)
        seconds = {step: first if step < cut else later for step in range(1, 2 * cut + lead)}
        seconds[cut] += boundary
        seconds[2 * cut] += later_boundary
        costs = costs_of(seconds, [cut, 2 * cut], lead, ended=None)
        costs = JobCosts(**{name: getattr(costs, name) for name in costs.__struct_fields__} | {"epoch_steps": length})
        whole = length * first + boundary + (epochs - 1) * (length * later + later_boundary)
        assert job_seconds(costs, epochs * length) == approx(whole)


def test_batches_that_workers_read_ahead_or_deliver_together_do_not_flatter_them():
    """Four workers take 1 s for a batch each, and had eight ready when the timing began."""
    seconds = {step: float(step >= 15 and step % 4 == 3) for step in range(7, 30)}
    assert costs_of(seconds, [], 4, ended=None).step == 0.25


def test_a_setting_pays_from_where_its_job_is_first_the_shorter():
    baseline = JobCosts(first_epoch_step=0.1, step=0.1)
    assert pays_from(baseline, JobCosts(once=9.01, first_epoch_step=0.07, step=0.07)) == 301
    assert pays_from(baseline, JobCosts(first_epoch_step=0.2, step=0.2)) is None


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_check_of_losses_seldom_cries_wolf_and_finds_a_model_that_has_stopped_learning(seeds):
    draw = random.Random(seeds)

    def rehearsals(end):
        ends = [draw.gauss(end, 0.03) for _ in range(seeds)]
        costs = JobCosts(first_epoch_step=1, step=1)
        return [Rehearsed(costs=costs, steps=20, boundaries=2, losses=[3.0] * 10 + [each] * 10) for each in ends]

    assert sum(not check_losses(rehearsals(1), rehearsals(1), "close").passed for _ in range(400)) <= 10
    assert not any(check_losses(rehearsals(1), rehearsals(3), "close").passed for _ in range(100))


@pytest.mark.parametrize(("limit", "kept"), [(10**7, 200), (250_000, 50)])
def test_a_rehearsals_cache_keeps_the_share_that_the_real_one_could(monkeypatch, limit, kept):
    monkeypatch.setattr(Store, "sees_few_samples", True)
    store = Store(10_000, limit, Ledger())
    store.add([(index, bytes(100), b"") for index in range(200)])
    assert np.count_nonzero(store.find(np.arange(200))[:, 0]) == approx(kept, abs=2)
