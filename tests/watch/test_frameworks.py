"""The callbacks and the probe under the real trainers: scripts/frameworks.py, where training runs at 8 samples/s."""

import csv
from importlib.util import find_spec

import pytest

approx = pytest.approx
pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("lightning", "transformers", "accelerate", "mmengine"))), reason="needs the extras"
)


@pytest.fixture(scope="module")
def framework(forked):
    return forked("frameworks.py")


@pytest.mark.parametrize(
    ("name", "steps", "samples"),
    [
        ("lightning_accumulating", 6, 44),
        ("lightning_gan", 12, 44),
        ("transformers_accumulating", 6, 44),
        ("mmengine_alone", 24, 768),
    ],
)
def test_the_callback_and_the_probe_count_exactly(framework, name, steps, samples):
    watched = framework(name)
    called_back = watched["returned"]["summary"]
    assert (watched["steps"], watched["samples"]) == (called_back["steps"], called_back["samples"]) == (steps, samples)
    assert None not in watched["phase_share"].values()
    assert f"{steps} steps" in watched["output"]
    assert "stepwatch:" not in watched["output"]


@pytest.mark.parametrize("name", ["lightning_accumulating", "lightning_gan"])
def test_lightning_logs_the_rate_without_validation(framework, name):
    run = framework(name)
    summary = run["returned"]["summary"]
    logged = [float(row["throughput/samples_per_sec"]) for row in csv.DictReader(run["returned"]["csv"].splitlines())]
    assert logged == approx([8] * (summary["steps"] - 1))
    assert (summary["samples_per_sec"], summary["time"]["evaluation_sec"]) == approx((8, 20))
    assert run["time"]["evaluation_sec"] > 0


def test_transformers_logs_reach_callbacks_that_come_first(framework):
    run = framework("transformers_accumulating")
    returned = run["returned"]
    heard = [
        (log.get("throughput/samples_per_sec"), log.get("throughput/tokens_per_sec"))
        for log in returned["heard"]
        if "loss" in log
    ]
    assert heard == [(None, None), *[approx((8, 40))] * 5]
    for summary in (run, returned["summary"]):
        assert (summary["tokens"], summary["token_slots"]) == (44 * 5, 44 * 8)
    assert returned["summary"]["time"]["evaluation_sec"] == approx(4)
    assert not returned["left_wrapped"]


@pytest.mark.parametrize(("name", "ranks"), [("mmengine_alone", 1), ("mmengine_two_ranks", 2)])
def test_mmengine_logs_each_epochs_average_after_its_warm_up(framework, name, ranks):
    run = framework(name)
    assert run["returned"]["logged"] == [None, *[approx(64 * ranks)] * 5, None, *[approx(32 * ranks)] * 5]
    assert f"avg throughput: {64 * ranks}" in run["output"]
    assert run["returned"]["summary"]["samples"] == 768 * ranks
