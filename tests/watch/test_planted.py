"""Planted causes in real processes and real gloo ranks: scripts/planted.py."""

import pytest


@pytest.fixture(scope="module")
def planted(forked):
    return forked("planted.py")


def only(kind, summary):
    found = [finding for finding in summary["findings"] if finding["kind"] == kind]
    assert len(found) == 1, summary["findings"]
    return found[0]


def test_a_stall_has_its_period_and_line(planted):
    run = planted("stall")
    stall = only("stall", run)
    assert stall["location"] == run["returned"]
    assert "very 10 steps" in stall["message"]


def test_workers_that_deliver_in_bursts_are_input_bound_not_a_stall(planted):
    run = planted("slow_workers")
    assert "num_workers=2" in only("input_bound", run)["message"]
    assert "stall" not in [finding["kind"] for finding in run["findings"]]


def test_a_slow_function_that_makes_batches_is_found_without_a_loader(planted):
    run = planted("slow_batch_function")
    assert only("input_bound", run)["location"] == run["returned"]


def test_a_meter_without_laps_still_finds_a_slow_loader(planted):
    summary = planted("slow_loader_under_a_meter")["returned"]
    assert summary["phase_share"]["data"] is None
    assert "num_workers=0" in only("input_bound", summary)["message"]


@pytest.mark.parametrize(("name", "kind"), [("anomaly", "anomaly_mode"), ("recompiling", "recompiles")])
def test_modes_have_their_line(planted, name, kind):
    assert only(kind, planted(name))["location"] == planted(name)["returned"]


def test_a_leak(planted):
    assert "Host memory grew" in only("memory_growth", planted("leak"))["message"]


def test_too_many_threads(planted):
    assert "set_num_threads" in only("oversubscribed", planted("threads"))["advice"]


def test_the_rate_agrees_with_the_scripts_own_clock(planted):
    run = planted("own_clock")
    ends = run["returned"][run["warmup_steps"] - 1 :]
    assert run["samples_per_sec"] == pytest.approx(4 * (len(ends) - 1) / (ends[-1] - ends[0]), rel=0.05)


@pytest.mark.parametrize(
    "name",
    ["late_in_forward", "late_in_backward", "late_with_batch_norm", "late_before_a_barrier", "late_when_sharded"],
)
def test_a_straggler_is_named_wherever_the_others_wait(planted, name):
    run = planted(name)
    assert (run["steps"], run["samples"]) == (16, 128)
    assert only("straggler", run)["rank"] == 1


def test_a_stall_is_blamed_on_the_rank_that_has_it(planted):
    assert only("stall", planted("one_rank_stalls"))["rank"] == 0


def test_ranks_that_share_a_batch_count_it_once(planted):
    assert planted("tensor_parallel")["samples"] == 80


def test_one_rank_can_ask_alone_and_phases_are_reduced_by_name(planted):
    returned = planted("only_one_rank_asks")["returned"]
    summary = returned["summary"]
    assert (summary["steps"], summary["samples"], returned["total"]) == (5, 60, 2)
    assert [rank["phase_share"]["data"] is None for rank in summary["ranks"]] == [False, True]
    assert sum(filter(None, summary["phase_share"].values())) == pytest.approx(1)
