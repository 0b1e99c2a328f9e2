"""Tuning plain scripts, and running them with the result."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stepwatch.analysis.history import load_histories
from stepwatch.experiments.script_subject import preload_for
from stepwatch.experiments.tune.search_space import Option
from stepwatch.records.run import Run

SCRIPT = Path(__file__).with_name("script.py")
FOUR_WORKERS = Option(
    "loader workers", "exact", lambda now: [{"loader_workers": 4}] * (not now.workers), on_loader=True
)


@pytest.fixture
def run(stepwatch_command, priced):
    return lambda *quirks: stepwatch_command("tune", "--budget", 300, "--save", "tuned.toml", SCRIPT, *quirks)


def watch(*words):
    return subprocess.run(
        [sys.executable, "-m", "stepwatch", "watch", *map(str, words)], capture_output=True, text=True
    )


def test_a_script_that_waits_is_tuned_exactly_and_its_files_are_safe(run, only):
    only(FOUR_WORKERS)
    real = ["plain.pt", "renamed.bin", "opened.ckpt", "model.safetensors", "old.pth", "final.pt"]
    real += ["model.bin", "old.bin", "traced.pt"]
    for name in real:
        Path(name).write_text("real")
    Path("version_0").mkdir()
    outcome = run("waits", "saves")
    assert f"watch --settings tuned.toml {SCRIPT} waits saves" in outcome.out
    assert "started several times" in outcome.err and "not contained" in outcome.err
    assert (outcome.summary["numerics"], outcome.summary["settings"]["loader_workers"]) == ("exact", 4)
    assert outcome.summary["speedup"] == pytest.approx(2)
    assert {path.name for path in Path().iterdir()} == {*real, "version_0", "tuned.toml", ".stepwatch"}
    assert {Path(name).read_text() for name in real} == {"real"}


def test_random_augmentation_is_the_same_distribution(run, only):
    only(FOUR_WORKERS)
    outcome = run("waits", "augments")
    assert outcome.summary["same_distribution"] and outcome.summary["numerics"] != "exact"
    assert "same distribution" in outcome.out.splitlines()[0]


def test_layout_is_injected_and_checked(run, only):
    only("layout")
    summary = run().summary
    assert summary["settings"]["channels_last"]
    assert summary["numerics"] in ("exact", "close")  # Some CPUs have one kernel for both layouts.
    assert summary["errors"].get("gradients", 0) < 1e-4


def test_weights_that_are_updated_by_hand_are_checked(run, only):
    only("layout")
    summary = run("by_hand").summary
    assert summary["settings"]["channels_last"] and summary["numerics"] in ("exact", "close")
    assert summary["baseline"]["samples_per_sec"] == pytest.approx(2 / 0.08)


def test_a_script_that_is_not_repeatable_is_unverified(run, only):
    only("layout")
    assert run("unseeded").summary["numerics"] == "unverified"


def test_what_the_script_chose_is_left_alone(run, only):
    only("loader workers", "fused optimizer")
    outcome = run("waits", "chooses")
    assert outcome.summary["trials"] == []
    assert "loader_workers, optimizer_impl" in outcome.out
    assert '--try="--num-workers 2"' in " ".join(outcome.summary["notes"])


def test_a_short_script_reaches_its_end_and_overwrites_nothing(run, only):
    only("layout")
    Path("final.pt").write_text("real")
    outcome = run("shortest", "unseeded")
    assert outcome.summary["settings"]["channels_last"]
    assert "The job has 11 steps, as a trial reached the script's end" in outcome.out
    assert Path("final.pt").read_text() == "real"


def test_a_script_that_gives_up_is_heard(run):
    outcome = run("fails", "--budget", 9)
    assert "The script was given --budget" in outcome.out
    assert outcome.status == 1
    assert "No such data set." in outcome.out


@pytest.mark.parametrize(
    ("source", "preloads"),
    [
        ("import os\nimport torch", True),
        ("import os\nos.environ['A'] = '1'\nimport torch", False),
        ("import mine\nimport torch", False),
        ("import os, mine, torch", False),
        ("import os, time, torch.nn", True),
        ("import os, torch\nif 'A' in os.environ: print(os.environ['A'], os.environ.get('B'))", True),
        ("import os, torch\ndef main(): os.environ.setdefault('HF_HOME', 'hub')", False),
        ("import os, torch\ndel os.environ['A']", False),
        ("from os import environ\nimport torch", False),
        ("import sys, torch\nsys.path.insert(0, 'vendor')", False),
        ("import torch\nprint 'old'", False),
    ],
)
def test_torch_is_left_for_a_script_that_may_set_it_up(tmp_path, source, preloads):
    (tmp_path / "train.py").write_text(source)
    assert ("torch._dynamo" in preload_for([sys.executable, str(tmp_path / "train.py")])) == preloads


def test_a_library_beside_the_script_wins_over_the_installed_one(in_project, stepwatch_command):
    for name in ("timm/__init__.py", "sympy.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("WHOSE = 'mine'")
    Path("train.py").write_text("import torch\nimport timm, sympy\nraise SystemExit(timm.WHOSE + sympy.WHOSE)")
    assert "timm" not in preload_for([sys.executable, "train.py"])
    assert "minemine" in stepwatch_command("tune", "train.py").out


def test_watch_points_to_tune_and_exact_settings_leave_the_weights_alone(in_project):
    plain = watch(SCRIPT, "waits", "seeded", "short")
    assert f"stepwatch tune --save tuned.toml {SCRIPT} waits seeded short" in plain.stderr
    weights = torch.load("final.pt")
    Path("tuned.toml").write_text('loader_workers = 4\nallocator = "huge-pages"\ntuned_on = "an abacus"')
    tuned = watch(
        "--settings", "tuned.toml", "--out", "tuned", "--json", "tuned.json", SCRIPT, "waits", "seeded", "short"
    )
    assert tuned.stderr.count("tuned on an abacus") == 1
    torch.testing.assert_close(torch.load("final.pt"), weights, rtol=0, atol=0)
    after = json.loads(Path("tuned.json").read_text())
    assert (after["steps"], after["samples"]) == (20, 40)
    assert load_histories(Run.open(Path("tuned")))[0].facts.loader.num_workers == 4


def test_watch_injects_precision_layout_optimizer_and_compiler(in_project):
    lines = ['precision = "amp_bfloat16"', "channels_last = true", 'optimizer_impl = "fused"', 'torchcompile = "eager"']
    Path("tuned.toml").write_text("\n".join(lines))
    done = watch("--settings", "tuned.toml", SCRIPT, "short")
    assert (done.returncode, done.stdout) == (0, "(torch.bfloat16, False) torch.float32 True None\n")


def test_watch_refuses_what_it_cannot_inject(stepwatch_command):
    Path("s.toml").write_text("accumulate = 4")
    outcome = stepwatch_command("watch", "--settings", "s.toml", SCRIPT)
    assert outcome.status == 2
    assert "accumulate = 4 cannot be applied" in outcome.err


def test_watch_explains_a_script_that_fails_at_its_start(in_project):
    Path("package").mkdir()
    Path("package/train.py").write_text("raise SystemExit(2)")
    assert "Put -m before it" in watch("package.train").stderr
    said = watch("-m", "package.train", "--json", "x.json").stderr
    assert "before the script failed" in said and "The script was given --json" in said and "ssh" not in said
