"""What the search tries, keeps and claims, on fake arms and a fake clock."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from arms import FakeLauncher
from fakes import Clock

import stepwatch as sw
from stepwatch.experiments.script_subject import ScriptSubject
from stepwatch.experiments.tune import conclusion, notes
from stepwatch.experiments.tune.api import Tuning
from stepwatch.experiments.tune.budget import Budget
from stepwatch.experiments.tune.search_space import Option
from stepwatch.experiments.workload_subject import WorkloadSubject
from stepwatch.records.environment import Environment
from stepwatch.records.errors import Interrupted
from stepwatch.records.messages import Failure
from stepwatch.records.run import Run
from stepwatch.records.survey import Survey
from stepwatch.records.training import Finding
from stepwatch.records.tune import TuneOptions
from stepwatch.records.workloads import WorkloadOptions
from stepwatch.views.progress import StatusLine
from stepwatch.views.report import tune_charts

approx = pytest.approx


def option(name, value=True, level="exact", stage="likely", **more):
    return Option(name, level, lambda now: [{name: value}], stage, **more)


LAYOUT, DENORMALS, THREADS = option("channels_last"), option("flush_denormal"), option("threads", 1)
CURE = option("threads", 1, on_loader=True, gain=lambda now: 4)
COMPILE = option("torchcompile", "inductor", stage="costly")


def costing(**factors):
    """A step takes 0.1 s, times the factor of each setting that is on."""
    return lambda spec: 0.1 * math.prod(factors.get(name, 1) for name in spec.settings.changes())


@pytest.fixture
def tune(tmp_path, monkeypatch, only):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()

    def tune(options, behave, *, script=False, run=None, **asked):
        only(*options)
        launcher = FakeLauncher(behave)
        subject = WorkloadSubject(["demo:mlp"], WorkloadOptions(), sw.Settings())
        subject = ScriptSubject(["train.py"], sw.Settings()) if script else subject
        tuning = Tuning(
            subject, TuneOptions(**asked), launcher, run or Run.create("tune"), StatusLine(), launcher.clock()
        )
        return tuning.complete(), launcher

    return tune


def outcomes(summary):
    return [(trial.option, trial.outcome) for trial in summary.trials]


@pytest.mark.parametrize(("core_wait", "threads", "is_told"), [(0.4, 2, True), (0.17, 2, False), (0.4, 8, False)])
def test_a_busy_machine_is_told_from_a_job_that_crowds_itself(tune, core_wait, threads, is_told):
    environment = Environment(stepwatch="", python="", platform="", cpu="", cpu_cores=4, threads=threads)
    survey = Survey(environment=environment, available=set(), operators=set(), chosen=set(), rounding=2**-23)
    step = costing(threads=0.4)
    summary, _ = tune([THREADS], lambda spec: {"step": step(spec), "core_wait": core_wait, "survey": survey})
    assert summary.settings["threads"] == 1
    assert any("Other programs" in note for note in summary.notes) == is_told


def test_the_time_left_keeps_the_proof_when_a_trial_is_late():
    clock = Clock()
    budget = Budget(120, clock(), clock, print)
    budget.expect(10, afterwards=40)
    lefts = [(clock.advance(seconds), budget.expected_left)[1] for seconds in (4, 30, 60)]
    assert lefts == approx([46, 40, 26])


def test_a_finding_that_no_setting_cures_is_passed_on():
    def finding(kind, gain, setting=None):
        return Finding(kind=kind, message="", advice="Pad less.", location="/a/b.py:7", gain=gain, setting=setting)

    others = [finding("padding", 2, "trim_padding=true"), finding("input_bound", 2), finding("stall", 1.05)]
    [note] = notes._on_edits_by_hand(SimpleNamespace(findings=[finding("padding", 1.33), *others]))
    assert "padding at b.py:7" in note and note.endswith("1.3×: Pad less.")


def test_likely_winners_are_tried_together(tune):
    step = costing(channels_last=1 / 2, threads=1 / 1.5)
    summary, launcher = tune([LAYOUT, THREADS], lambda spec: {"step": step(spec)})
    assert outcomes(summary) == [("channels_last + threads", "faster")]
    assert summary.speedup == summary.job_speedup == approx(3)
    assert [gain.speedup for gain in summary.gains] == [None, None]
    assert sw.Settings.load(summary.saved_to) == sw.Settings(channels_last=True, threads=1)
    assert not launcher.running


def test_a_bundle_that_gains_nothing_is_halved_until_the_culprit_is_out(tune):
    step = costing(channels_last=1 / 2, flush_denormal=4, threads=1 / 1.5)
    summary, _ = tune([LAYOUT, DENORMALS, THREADS], lambda spec: {"step": step(spec)})
    assert outcomes(summary) == [
        ("channels_last + flush_denormal + threads", "no_gain"),
        ("channels_last", "faster"),
        ("flush_denormal + threads", "no_gain"),
        ("flush_denormal", "no_gain"),
        ("threads", "faster"),
    ]
    assert summary.speedup == approx(3) and [gain.speedup for gain in summary.gains] == approx([2, 1.5])


@pytest.mark.parametrize(
    ("searched", "whole", "given"),
    [
        ([2.9], 2.2, [2.2]),
        ([2, 1.2], 2.2, [2, 1.2]),
        ([3.7, 1.5], 2.2, [None, None]),
        ([1.1, 1.2], 2.2, [None, None]),
        ([1.2, None, None], 2.2, [1.2, None, None]),
        ([3.7, None, None], 2.2, [None, None, None]),
    ],
)
def test_each_options_gain_is_given_only_if_the_fresh_rounds_bear_it_out(searched, whole, given):
    gains = dict(enumerate(searched))
    best = SimpleNamespace(job_speedup=whole, job_speedup_low=whole - 0.2, job_speedup_high=whole + 0.2)
    assert conclusion._gains_of(SimpleNamespace(picks=gains, gains=gains), best) == given


def test_a_bundle_that_disappoints_is_tried_without_each_option(tune):
    hopeful = option("channels_last", gain=lambda now: 4)
    summary, _ = tune([hopeful, THREADS], lambda spec: {"step": costing(channels_last=1 / 4, threads=3)(spec)})
    assert outcomes(summary) == [("channels_last + threads", "faster"), ("threads", "dropped")]
    assert summary.speedup == approx(4) and summary.settings["threads"] is None


def test_the_profile_orders_the_options_and_rules_some_out(tune):
    rare = option("flush_denormal", stage="unlikely", gain=lambda now: 14)
    options = [option("threads", 1, gain=lambda now: 1.01), LAYOUT, rare]
    summary, _ = tune(options, lambda spec: {"step": costing(flush_denormal=1 / 14)(spec)})
    assert outcomes(summary)[0] == ("flush_denormal + channels_last", "faster")
    assert summary.skipped == ["threads"] and "too little to gain: threads" in str(summary)


def test_the_best_so_far_is_not_started_again_for_each_candidate(tune):
    _, launcher = tune([LAYOUT, DENORMALS, THREADS], lambda spec: {"step": 0.1})
    assert [spec.settings.changes() for spec in launcher.started].count({}) == 2  # After the first look


def lucky(times, step):
    """The first processes with channels-last happen to be fast."""
    luck = iter([0.5] * times)
    return lambda spec: {"step": step(spec) * (next(luck, 1) if spec.settings.channels_last else 1)}


def test_an_unlikely_winner_has_to_win_twice(tune):
    summary, _ = tune([option("channels_last", stage="unlikely"), THREADS], lucky(1, costing(threads=1 / 4)))
    assert outcomes(summary) == [("threads", "faster"), ("channels_last", "faster"), ("channels_last", "dropped")]
    assert summary.speedup == approx(4) and not summary.settings["channels_last"]


def test_a_loaders_gain_far_past_its_estimate_has_to_be_repeated(tune):
    options = [option("channels_last", on_loader=True, adds_workers=True, spans_epochs=True), CURE]
    summary, _ = tune(options, lucky(1, costing(threads=1 / 4)), script=True)
    assert outcomes(summary) == [("threads", "faster"), ("channels_last", "faster"), ("channels_last", "dropped")]


def test_a_winner_by_luck_is_not_confirmed(tune):
    summary, _ = tune([LAYOUT], lucky(1, costing()))
    assert (summary.speedup, summary.settings["channels_last"]) == (1, False)
    assert "fresh processes did not show that" in str(summary)


@pytest.mark.parametrize("budget", [40, 80, 150])
def test_the_budget_is_kept_and_what_had_no_time_is_named(tune, budget):
    step = costing(channels_last=1 / 2)
    summary, _ = tune([LAYOUT, COMPILE], lambda spec: {"step": step(spec), "start": 2}, budget=budget)
    assert summary.elapsed_sec <= budget
    assert summary.untried == (["torchcompile"] if budget < 80 else [])
    assert summary.speedup == approx(2)


@pytest.mark.parametrize("start", [1, 3, 8, 20, 30, 120])
@pytest.mark.parametrize("budget", [None, 60, 240])
def test_a_budget_is_kept_or_its_need_is_told_after_the_first_start(tune, capsys, start, budget):
    options = [LAYOUT, THREADS, option("tf32", level="mixed"), option("flush_denormal", stage="unlikely")]
    summary, launcher = tune(
        options, lambda spec: {"step": costing(channels_last=0.2)(spec) / 2, "start": start}, script=True, budget=budget
    )
    assert summary.job_speedup == approx(5) and summary.rounds >= 2
    assert summary.elapsed_sec <= 1.1 * (summary.budget_needed_sec or summary.budget_sec)
    is_too_small = budget is not None and 4 * (start + 2) > 1.1 * budget
    assert (summary.budget_needed_sec is not None) == is_too_small == ("is too small" in capsys.readouterr().err)
    assert start < 30 or len(launcher.started) <= 8


def test_where_starts_are_dear_a_small_prospect_is_not_worth_three_more(tune):
    step = costing(channels_last=0.2, threads=0.97)
    options = [LAYOUT, option("threads", 1, stage="unlikely")]
    summary, launcher = tune(options, lambda spec: {"step": step(spec) / 2, "start": 30}, script=True)
    assert (summary.job_speedup, summary.untried, len(launcher.started)) == (approx(5), ["threads"], 6)


@pytest.mark.parametrize(("gains", "rounds", "is_saved"), [([6, 3, 4.5], 3, True), ([6, 1], 2, False)])
def test_a_large_gain_that_two_rounds_leave_undecided_gets_another(tune, gains, rounds, is_saved):
    def behave(spec):
        return {"step": 0.05 / (gains[spec.repeat] if spec.settings.channels_last else 1), "start": 30}

    summary, _ = tune([LAYOUT], behave, script=True, budget=160)
    assert (summary.rounds, bool(summary.settings["channels_last"])) == (rounds, is_saved)
    assert summary.elapsed_sec <= 1.1 * (summary.budget_needed_sec or summary.budget_sec)


@pytest.mark.parametrize(("autotuning", "starts", "true_speedup"), [(20, 6, 50 / 30), (0.1, 4, 50 / 10.1)])
def test_first_steps_that_the_searchs_round_could_not_time_count_in_full(tune, autotuning, starts, true_speedup):
    def behave(spec):
        once = autotuning if spec.settings.channels_last and spec.check is None else 0
        return {"step": costing(channels_last=0.2)(spec) / 2, "start": 30, "costs": {"once": once}}

    summary, launcher = tune([LAYOUT], behave, script=True, budget=160, job_steps=1000)
    assert (summary.job_speedup, summary.rounds) == (approx(true_speedup, rel=0.01), 2)
    assert len(launcher.started) == starts
    assert summary.elapsed_sec <= 1.1 * (summary.budget_needed_sec or summary.budget_sec)


def test_small_prospects_do_not_use_up_the_time_that_compiling_needs(tune):
    small = [option(name, stage="unlikely") for name in ("flush_denormal", "onednn_linear", "channels_last")]
    promising = option("torchcompile", "inductor", stage="costly", gain=lambda now: 1.5)
    step = costing(torchcompile=1 / 2)
    summary, _ = tune([*small, promising], lambda spec: {"step": step(spec), "start": 2}, script=True, budget=100)
    assert summary.job_speedup == approx(2) and summary.elapsed_sec < 110


def test_a_faster_first_epoch_does_not_make_up_for_slower_later_ones(tune):
    def behave(spec):
        first, later = (0.005, 0.005) if spec.settings.channels_last else (0.02, 0.001)
        return {"step": later, "costs": {"first_epoch_step": first, "epoch_steps": 400}}

    long, _ = tune([LAYOUT], behave, script=True, job_epochs=20)
    assert outcomes(long) == [("channels_last", "no_gain")] and long.trials[0].speedup == approx(39 / 100)
    short, _ = tune([LAYOUT], behave, script=True, job_epochs=2)
    assert (short.job_speedup, short.speedup) == (approx(2.1), approx(0.2))
    assert short.job.saved_sec == approx(400 * 0.011)


def test_the_chart_of_levels_has_the_figure_of_the_headline(tune):
    def behave(spec):
        return {"step": costing(channels_last=1 / 4)(spec) / 10, "costs": {"once": 0.5}}

    summary, _ = tune([LAYOUT], behave, script=True, job_steps=100)
    (levels,) = (chart for chart in tune_charts(summary) if "level" in chart.title)
    assert [(row.label, row.value) for row in levels.rows] == [("exact", approx(1.5 / 0.75))]


def test_what_is_saved_between_epochs_counts(tune):
    def behave(spec):
        return {"step": 0.01, "costs": {"epoch_steps": 10, "boundary": 0.0 if spec.settings.channels_last else 0.2}}

    summary, _ = tune([LAYOUT], behave, script=True, job_epochs=11)
    assert (summary.speedup, summary.job_speedup) == (approx(1), approx(3.1 / 1.1))


def test_compiling_is_not_saved_for_a_job_too_short_to_repay_it(tune):
    def behave(spec):
        return {"step": costing(torchcompile=1 / 2)(spec), "compile_seconds": 10.02 * bool(spec.settings.torchcompile)}

    summary, _ = tune([COMPILE], behave, script=True, job_steps=100)
    assert summary.job_speedup == 1 and "pays only from about 201 steps" in str(summary)
    summary, _ = tune([COMPILE], behave, script=True, job_steps=1000)
    assert (summary.job_speedup, summary.job.pays_from_steps) == (approx(100 / 60.02), 201)


@pytest.mark.parametrize("later", [{"digest": "other"}, {"draws": ["first", "other"]}])
def test_what_parts_ways_after_its_first_steps_is_not_exact(tune, later):
    def behave(spec):
        rehearsed = {"digest": "same", "draws": ["first", "second"]} | (later if spec.settings.channels_last else {})
        return {"step": costing(channels_last=1 / 2)(spec), "rehearsed": rehearsed}

    summary, _ = tune([LAYOUT], behave, script=True)
    assert (summary.numerics, summary.same_distribution) == ("close", "draws" in later)
    summary, _ = tune([LAYOUT], behave, script=True, numerics="exact")
    assert summary.job_speedup == 1 and not summary.settings["channels_last"]


@pytest.mark.parametrize(("end", "is_saved"), [(1.01, True), (1.5, False), (None, False)])
def test_a_loss_curve_is_judged_against_the_spread_over_seeds(tune, end, is_saved):
    def behave(spec):
        last = 1.0 if not spec.settings.channels_last else end if spec.repeat or end else 1.0
        losses = [3.0] * 10 + [last and last + 0.01 * (spec.repeat % 3)] * 10
        rehearsed = {"losses": losses, "digest": repr(spec.settings.channels_last)}
        return {"step": costing(channels_last=1 / 2)(spec), "rehearsed": rehearsed}

    summary, _ = tune([LAYOUT], behave, script=True)
    assert bool(summary.settings["channels_last"]) == is_saved == ("good evidence" in str(summary))
    assert is_saved or "is not saved" in str(summary)


def test_a_scripts_own_flags_are_tried_and_handed_back(tune):
    def behave(spec):
        words = spec.script.command
        speed = (2 if "--fast" in words else 1) * (4 if "-b" in words else 1)
        return {"step": 0.1 / speed, "rehearsed": {"batch_shape": "large" if "-b" in words else "small"}}

    summary, _ = tune([], behave, script=True, try_=["--fast 'a b'", "--idle", "-b 256"])
    assert outcomes(summary) == [("--fast 'a b'", "faster"), ("--idle", "no_gain"), ("-b 256", "wrong")]
    assert summary.arguments == ["--fast", "a b"] and "train.py --fast 'a b'" in str(summary)


def test_an_interrupted_tuning_goes_on_without_its_finished_trials(tune):
    options, run = [LAYOUT, option("threads", 1, stage="unlikely")], Run.create("tune")

    def behave(spec, interrupts):
        if interrupts and spec.settings.threads:
            raise KeyboardInterrupt
        return {"step": costing(channels_last=1 / 2, threads=1 / 2)(spec)}

    with pytest.raises(Interrupted):
        tune(options, lambda spec: behave(spec, True), script=True, run=run)
    assert [trial["outcome"] for trial in json.loads((run.folder / "summary.json").read_text())["trials"]] == ["faster"]
    summary, launcher = tune(options, lambda spec: behave(spec, False), script=True, run=run)
    assert summary.job_speedup == approx(4) and outcomes(summary)[0] == ("channels_last", "faster")
    assert launcher.started[1].settings.threads == 1


def test_a_candidate_that_starts_too_slowly_is_stopped(tune):
    summary, _ = tune([LAYOUT], lambda spec: {"step": 0.1, "start": 1000 if spec.settings.channels_last else 1})
    assert outcomes(summary) == [("channels_last", "out_of_time")]
    assert summary.elapsed_sec < 150 and summary.error and "Nothing faster" not in str(summary)


def test_compilation_says_when_it_pays_off(tune):
    step = costing(torchcompile=1 / 2)
    summary, _ = tune(
        [COMPILE], lambda spec: {"step": step(spec), "compile_seconds": 10.02 * bool(spec.settings.torchcompile)}
    )
    assert summary.compile_pays_off_steps == 201  # Each saves 0.05 s.


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize(("share", "reported"), [(0.6, 0.6), (0.6, 0.1)])
def test_a_model_that_fills_its_device_is_tuned_one_process_at_a_time(tune, script, share, reported):
    step = costing(channels_last=1 / 2, threads=1 / 2)
    summary, launcher = tune(
        [LAYOUT, THREADS], lambda spec: {"step": step(spec), "share": share, "device_share": reported}, script=script
    )
    assert (summary.speedup, launcher.most_at_once) == (approx(4), 1)


def test_a_candidate_that_does_not_fit_alone_has_failed(tune):
    summary, _ = tune([LAYOUT], lambda spec: {"step": 0.1, "share": 1.5 if spec.settings.channels_last else 0.1})
    assert outcomes(summary) == [("channels_last", "failed")]


@pytest.mark.parametrize(
    ("ports", "at_once"), [(lambda: iter(lambda: "29500", None), 1), (lambda: iter(range(1, 999)), 2)]
)
def test_ranks_that_meet_at_a_fixed_port_never_have_company(tune, ports, at_once):
    step, port = costing(channels_last=1 / 2), ports()
    summary, launcher = tune([LAYOUT], lambda spec: {"step": step(spec), "rendezvous": str(next(port))}, script=True)
    assert (summary.speedup, launcher.most_at_once) == (approx(2), at_once)


@pytest.mark.parametrize(("length", "device"), [(10, {}), *((length, {"lead_in": 1}) for length in (13, 16, 19, 33))])
def test_a_short_script_is_rehearsed_to_its_end(tune, length, device):
    step = costing(channels_last=1 / 2)
    summary, _ = tune([LAYOUT], lambda spec: {"step": step(spec) / 2, "length": length} | device, script=True)
    assert summary.speedup == approx(2)
    assert summary.job.steps == length or length > 30


def test_on_a_full_card_the_best_so_far_is_timed_once(tune):
    _, launcher = tune([LAYOUT, DENORMALS, THREADS], lambda spec: {"step": 0.1, "share": 0.6, "lead_in": 1})
    assert [spec.settings.changes() for spec in launcher.started].count({}) == 2  # After the first look


def test_a_script_is_offered_only_what_can_reach_it(tune):
    summary, _ = tune([option("grad_checkpointing"), LAYOUT], lambda spec: {"step": 0.1}, script=True)
    assert outcomes(summary) == [("channels_last", "no_gain")]


def test_a_winner_that_fails_afresh_is_not_saved(tune):
    def behave(spec):
        fails = spec.settings.channels_last and spec.check is None
        return {"step": costing(channels_last=1 / 2)(spec), "failure": fails and Failure("exception", "Boom.")}

    summary, _ = tune([LAYOUT], behave)
    assert summary.speedup == 1 and "failed when measured afresh. Boom." in str(summary)
