"""`stepwatch bench` from its arguments to its files, through real workers."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import stepwatch as sw

WORK = Path(__file__).with_name("users_work.py")
QUICK = ("--num-warm-iter", 1, "--num-bench-iter", 6, "--repeats", 1)


@pytest.fixture
def bench(stepwatch_command):
    shutil.copy(WORK, "work.py")
    return lambda *arguments: stepwatch_command("bench", *arguments)


def test_the_default_gives_an_interval_from_separate_processes(bench):
    outcome = bench("--budget", 0.1, "--json", "copy.json", "--detail")
    inference, train = outcome.results
    assert outcome.status == 0
    assert [(each["workload"], each["mode"]) for each in outcome.results] == [
        ("demo:cnn", "inference"),
        ("demo:cnn", "train"),
    ]
    for result in (inference, train):
        assert result["repeats"] == 3
        assert result["samples_per_sec_low"] < result["samples_per_sec"] < result["samples_per_sec_high"]
        assert result["samples_per_sec"] * result["step_time_ms"] / 1000 == pytest.approx(result["batch_size"])
        assert result["step_time_median_ms"] <= result["step_time_p95_ms"]
        assert result["peak_memory_bytes"] > 0
        assert result["compile_sec"] is None and result["tokens_per_sec"] is None
    assert 0 < train["forward_ms"] + train["backward_ms"] + train["optimizer_ms"] <= train["step_time_ms"]
    macs = 27 * 32 * 16**2 + 9 * 32 * 64 * 8**2 + 9 * 64 * 128 * 4**2 + 128 * 10
    assert inference["gmacs"] == pytest.approx(macs / 1e9)
    assert train["flops_per_step"] == 2 * train["batch_size"] * (3 * macs - 27 * 32 * 16**2)
    assert train["flops_per_sec"] == pytest.approx(train["flops_per_step"] / train["step_time_ms"] * 1000)
    assert train["peak_source"] in ("measured", "datasheet")
    assert json.loads(Path("copy.json").read_text()) == outcome.summary
    assert outcome.summary["environment"]["torch"] == torch.__version__
    assert Path(".stepwatch/.gitignore").read_text() == "*\n"
    assert "--result" not in outcome.out


def test_dict_batches_count_real_and_padded_tokens(bench):
    outcome = bench("work.py:text", "--model-kwargs", "width=10", *QUICK)
    for result in outcome.results:
        assert (result["batch_size"], result["parameters"]) == (4, 50 * 10 + 80 * 3 + 3)
        assert result["tokens_per_sec"] == pytest.approx(5 * result["samples_per_sec"])
        assert result["token_slots_per_sec"] == pytest.approx(8 * result["samples_per_sec"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_loader_shows_as_a_gap(bench, workers):
    arguments = ("--model-kwargs", "delay=0.02", f"workers={workers}", "--bench", "train", "--budget", 0.05)
    outcome = bench("work.py:text", "-b", 2, "--with-loader", "--repeats", 1, *arguments)
    [result] = outcome.results
    # Sleeping alone allows 50 samples/s a process; a window may begin with two batches a worker waiting.
    assert result["loader_samples_per_sec"] < (50 if workers == 0 else 350) < result["samples_per_sec"]
    assert "The loader costs" in outcome.out


def test_uneven_batches_are_counted_not_derived(bench):
    [trial] = bench("work.py:uneven", "--bench", "train", *QUICK).trials
    assert trial["measurements"][0]["timing"]["window"]["samples"] == 20


def test_an_ambiguous_batch_gives_no_rate_until_it_is_counted(bench):
    outcome = bench("work.py:ambiguous", "--bench", "train", *QUICK)
    assert outcome.results[0]["samples_per_sec"] is None and outcome.results[0]["step_time_ms"] > 0
    assert "count(batch)" in outcome.out
    counted = bench("work.py:ambiguous", "--model-kwargs", "counted=true", "--bench", "train", *QUICK)
    assert counted.results[0]["samples_per_step"] == 6


def test_several_sizes_of_a_bare_model(bench):
    outcome = bench("-b", 2, 6, "work.py:bare", "--input-size", 1, 8, 8, "--bench", "train", "--accumulate", 2, *QUICK)
    assert [(each["batch_size"], each["samples_per_step"]) for each in outcome.results] == [(2, 4), (6, 12)]
    assert "Memory" in outcome.out and "#" in outcome.out


def test_a_module_path_and_a_function_object(bench, capsys):
    assert bench("work:plain", "--bench", "infer", *QUICK).results[0]["batch_size"] == 4
    width = 7

    def make(batch_size):
        return torch.nn.Linear(width, 3)

    summary = sw.bench(make, make, "demo:mlp", input_size=[7], batch_size=2, bench="train", repeats=1, budget=0.01)
    assert [(each.workload, each.parameters) for each in summary.results] == [("make", 24), ("demo:mlp", 586)]
    assert "Samples/s" in str(summary)
    with pytest.raises(sw.UsageError, match="Did you mean batch_size"):
        sw.bench(make, batchsize=2)
    with pytest.raises(sw.UsageError, match="function that builds it"):
        sw.bench(make(2))


def test_what_the_workload_prints_goes_to_the_run_folder(bench):
    outcome = bench("work.py:plain", "--bench", "infer", *QUICK)
    assert "printed by" not in outcome.out + outcome.err
    assert "printed by the user's code" in Path(outcome.summary["folder"], "output.log").read_text()


def test_timms_protocol_for_one_model(bench):
    outcome = bench("--model", "test_resnet", "--img-size", 32, "--device", "cpu", "-b", 2, "--detail")
    row = json.loads(outcome.out.split("--result\n")[-1])
    assert list(row) == [
        "model",
        *(f"infer_{name}" for name in ("samples_per_sec", "step_time", "batch_size", "img_size", "gmacs", "macts")),
        *(f"train_{name}" for name in ("samples_per_sec", "step_time", "fwd_time", "bwd_time", "opt_time")),
        *("train_batch_size", "train_img_size", "param_count"),
    ]
    assert (row["model"], row["param_count"], row["train_batch_size"], row["infer_img_size"]) == (
        "test_resnet",
        0.47,
        2,
        32,
    )
    assert row["train_samples_per_sec"] * row["train_step_time"] == pytest.approx(2000, rel=0.01)
    assert [(each["warmup_steps"], each["steps"], each["repeats"]) for each in outcome.results] == [(10, 40, 1)] * 2
    assert outcome.summary["settings"]["tf32"] is True


def test_timms_sweep_is_sorted_and_keeps_failures(bench):
    Path("models.txt").write_bytes("# ours\r\n\r\n Test_ResNet \r\nwork.py:mismatched\r\ntest_vit\r\n".encode("utf-16"))
    outcome = bench("--model-list", "models.txt", "-b", 2, "--img-size", 32, "--results-file", "out/rows.csv", *QUICK)
    rows = json.loads(outcome.out.split("--result\n")[-1])
    assert outcome.status == 1
    assert {row["model"] for row in rows[:2]} == {"test_resnet", "test_vit"}
    assert rows[0]["infer_samples_per_sec"] >= rows[1]["infer_samples_per_sec"]
    assert list(rows[2]) == ["model", "error"]
    with Path("out/rows.csv").open(newline="") as file:
        assert list(csv.DictReader(file)) == [
            {key: str(row.get(key, "")) for key in [*rows[0], "error"]} for row in rows
        ]


def test_timms_default_batch_and_a_wildcard_with_one_match(bench):
    arguments = ("--bench", "inference", "--img-size", 8, "--results-file", "rows", "--results-format", "json", *QUICK)
    assert bench("-m", "test_resne?", *arguments).status == 0
    [row] = json.loads(Path("rows").read_text())
    assert row["infer_batch_size"] == 256 and "train_step_time" not in row


@pytest.mark.parametrize(("mode", "gmacs"), [("profile", 4.09), ("profile_fvcore", 4.11)])
def test_resnet50s_published_profile(bench, mode, gmacs):
    outcome = bench("--model", "resnet50", "--bench", mode, "--img-size", 224)
    assert json.loads(outcome.out.split("--result\n")[-1]) == {
        "model": "resnet50",
        "infer_gmacs": gmacs,
        "infer_macts": 11.11,
        "infer_batch_size": 1,
        "infer_img_size": 224,
        "param_count": 25.56,
    }
    assert "layer4" in outcome.out


def test_a_model_of_four_terabytes_is_profiled(bench):
    [result] = bench("work.py:giant", "--input-size", 2**20, "--bench", "profile").results
    assert (result["parameters"], result["flops_per_step"]) == (2**40, 2 * 2 * 2**40)


def test_a_model_that_needs_values_is_profiled_with_them(bench):
    [result] = bench("work.py:reads_values", "--bench", "profile").results
    assert result["gmacs"] == pytest.approx(8e-9)


def test_two_ranks_report_their_sum_and_scaling(bench):
    outcome = bench("work.py:plain", "--nproc", 2, "--bench", "train", "--device", "cpu", *QUICK)
    [result] = outcome.results
    assert (result["ranks"], result["batch_size"], result["samples_per_step"]) == (2, 4, 8)
    assert result["scaling_efficiency"] == pytest.approx(
        result["samples_per_sec"] / 2 / result["single_rank_samples_per_sec"]
    )
    assert result["flops_per_step"] == 2 * (2 * 2 * 4 * 4 * 2)


def test_a_failing_rank_is_named(bench):
    outcome = bench("work.py:fails_on_second_rank", "--nproc", 2, "--bench", "train", "--device", "cpu", *QUICK)
    assert (outcome.status, outcome.results[0]["error"]) == (1, "Rank 1: ValueError: bad shard")


@pytest.mark.parametrize("compiler", [("--torchcompile", "aot_eager"), ("--torchscript",), ("--aot-autograd",)])
def test_compile_time_stands_apart_and_flops_are_the_same(bench, compiler):
    outcome = bench("demo:mlp", *compiler, "-b", 2, "--num-warm-iter", 4, "--num-bench-iter", 3, "--repeats", 1)
    assert [each["compile_sec"] > 0 for each in outcome.results] == [True, True]
    assert outcome.results[0]["flops_per_step"] == 2 * 2 * (64 * 32 + 32 * 10)


def test_compiling_among_the_timed_steps_is_flagged(bench):
    arguments = ("--torchcompile", "eager", "--num-warm-iter", 0, "--num-bench-iter", 5, "--repeats", 1)
    outcome = bench("demo:mlp", "--bench", "infer", *arguments)
    assert "still compiling" in outcome.out and outcome.results[0]["steady"] is False


def test_flags_override_the_settings_file(bench):
    Path("tuned.toml").write_text('precision = "amp_bfloat16"\nchannels_last = true\nthreads = 2\n')
    outcome = bench("demo:mlp", "--settings", "tuned.toml", "--no-channels-last", "--bench", "infer", *QUICK)
    settings = outcome.summary["settings"]
    assert (settings["precision"], settings["channels_last"], outcome.results[0]["threads"]) == (
        "amp_bfloat16",
        False,
        2,
    )


def test_float16_is_warned_of_only_where_it_is_emulated(bench):
    outcome = bench("demo:mlp", "--amp", "--precision", "bfloat16", "--device", "cpu", "--bench", "infer", *QUICK)
    assert "--amp overrides --precision bfloat16" in outcome.err
    assert ("very slow" in outcome.err) != torch.ops.mkldnn._is_mkldnn_fp16_supported()


def test_a_flag_for_another_mode_is_pointed_out(bench):
    outcome = bench("demo:mlp", "--bench", "infer", "--clip-grad", 1, *QUICK)
    assert "--clip-grad has no effect on --bench inference" in outcome.err
    assert "--repeats has no effect on --bench profile" in bench("demo:mlp", "--bench", "profile", "--repeats", 2).err
    assert "no effect" not in bench("--model", "test_efficientnet", "--bench", "profile").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet18 resnett34", "Did you mean resnet34"),
        ("zzz_*", "No timm model matches"),
        ("resnet18.a9_in1k", "Did you mean resnet18.a"),
        ("torchvision:resnet19", "Did you mean resnet18"),
        ("torchvison:resnet18", "Did you mean torchvision:"),
        ("demo:cn", "Did you mean cnn"),
        ("distilbert/distilgpt2", "Did you mean hf:distilbert/distilgpt2"),
        ("wrok.py:plain", "Did you mean work.py"),
        ("work.py", "as in work.py:make"),
        ("work.py:plan", "Did you mean plain"),
        ("work.py:SHARED", "Name a function"),
        ("work.py:text --model-kwargs widht=3", "Did you mean width"),
        ("work.py:text --model-kwargs 3", "key=value"),
        ("work.py:fixed -b 3", "batch_size argument"),
        ("--chanels-last", "Did you mean --channels-last"),
        ("--bench trian", "Did you mean train"),
        ("--precision bf16", "Write amp_bfloat16 for mixed precision"),
        ("--precision int8", "Choose from"),
        ("--opt adamv", "Did you mean adam"),
        ("--torchcompile inducter", "Did you mean inductor"),
        ("--torchscript --torchcompile", "exclude each other"),
        ("--fuser nvfuser", "no longer has nvFuser"),
        ("--device cuda:99", "There is no"),
        ("--device tpu", "Unknown device"),
        ("-b 0", "at least 1"),
        ("-b", "--batch-size"),
        ("--budget nan", "above 0"),
        ("--memory-limit 8", "with its unit"),
        ("--seq-len 8 resnet18", "applies only to hf, demo"),
        ("--with-loader", "needs your own Workload"),
        ("--json work.py/a.json", "Cannot write --json"),
        ("--results-file .", "is a folder"),
        ("--out work.py", "Cannot write --out"),
        ("--model-list none.txt", "does not exist"),
        ("--settings work.py", "not valid TOML"),
    ],
)
def test_wrong_input_is_refused_before_any_work(bench, arguments, message):
    outcome = bench(*arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err and "Traceback" not in outcome.err
    assert not Path(".stepwatch").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("work.py:bare", "--input-size"),
        ("torchvision:fcn_resnet50", "is not a classifier"),
        ("work.py:plain --opt adam", "--opt would have no effect"),
        ("test_resnet --model-kwargs depht=3", "takes no argument 'depht'"),
    ],
)
def test_wrong_input_that_shows_only_in_building_is_still_usage(bench, arguments, message):
    outcome = bench(*arguments.split())
    assert outcome.status == 2 and message in outcome.err and "Traceback" not in outcome.err


def test_a_missing_library_gives_the_install_command(bench, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for arguments, package in [(["resnet18"], "timm"), (["--bench", "profile_deepspeed"], "deepspeed")]:
        outcome = bench(*arguments)
        assert outcome.status == 2 and f"pip install {package}" in outcome.err
