"""Both recipes in real processes, and as the commands name them."""

import ast
import importlib
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from commands import run_main
from engine.toys import Job, on_ranks
from fit.aids import At, checkpoint, final_weights, fit, metrics, same_state
from PIL import Image
from torch import nn

import stepwatch as sw
from stepwatch.workloads import recipes
from stepwatch.workloads.recipes.mri.phantoms import cached_phantoms

TINY = {
    "mri": {"channels": 2, "pools": 1, "adversary": 1.0, "adversary_warmup": 3},
    "ghn": {"architectures": 6, "meta_batch": 3, "hidden": 8, "channels": 8, "size": 4},
}


@pytest.fixture
def options(recipe, tmp_path):
    if recipe == "mri":
        return TINY[recipe] | {"data": str(cached_phantoms(2, 16, 1))}  # Four steps an epoch.
    for number, pixels in enumerate(torch.randint(256, (10, 4, 4), generator=torch.manual_seed(0)).byte()):
        Path(f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.numpy()).save(f"pictures/{number % 2}/{number}.png")
    return TINY[recipe] | {"data": str(tmp_path / "pictures")}


def built(recipe, options, home=recipes.__name__):
    torch.manual_seed(0)
    work = importlib.import_module(f"{home}.{recipe}").make(4, **options)
    for group in work.evaluate.held_out.values() if recipe == "ghn" else ():
        del group[2:]  # Validating 50 networks would take most of these tests' time.
    return work


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("recipe", TINY)
def test_a_killed_run_resumes_to_the_unbroken_weights(recipe, options, tmp_path):
    def killed(rank):
        kill = At(7, lambda state: os.kill(os.getpid(), signal.SIGKILL))
        fit(built(recipe, options), kill, out=tmp_path / "run", steps=10, checkpoint_every=3)

    job = Job(killed)
    assert job.results() == [None] and job.processes[0].exitcode == -signal.SIGKILL
    assert checkpoint("run")["step"] == 6
    _, resumed = fit(built(recipe, options), out="run", steps=10, resume=True)
    _, whole = fit(built(recipe, options), out="whole", steps=10)
    assert same_state(final_weights("run"), final_weights("whole")) and resumed.validation == whole.validation
    assert same_state(checkpoint("run")["loss_modules"], checkpoint("whole")["loss_modules"])


@pytest.mark.parametrize(("recipe", "batches"), [("mri", 2), ("ghn", 1)])
def test_two_ranks_train_as_one_process_does(recipe, batches, options, tmp_path):
    """The ranks share out the slices of one recipe, and the architectures of the other."""
    options |= {"adversary_warmup": 0} if recipe == "mri" else {}
    train, clip = {"steps": 2, "log_every": 1}, {"clip_grad": 5}  # Clipping logs the gradient's norm.

    def on_rank(rank):
        return fit(built(recipe, options), out=tmp_path / "two", settings=clip, **train)[1]

    summary, _ = on_ranks(on_rank)
    _, alone = fit(built(recipe, options), out="one", settings=clip | {"accumulate": batches}, **train)
    assert summary.samples == alone.samples == 2 * 4 * batches
    assert summary.validation == pytest.approx(alone.validation, abs=0.01)  # Adam magnifies rounding.
    for two, one in zip(metrics("two", "step"), metrics("one", "step"), strict=True):
        assert two["latest"] == pytest.approx(one["latest"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("recipe", ["mri"])
def test_bench_takes_a_recipe_with_its_loader(recipe, options, stepwatch_command):
    given = [f"{name}={value}" for name, value in options.items()]
    flags = ["--bench", "train", "--budget", 0.1, "--with-loader", "--device", "cpu"]
    outcome = stepwatch_command("bench", f"recipe:{recipe}", *flags, "--model-kwargs", *given)
    assert outcome.status == 0, outcome.err
    [result] = outcome.results
    assert result["workload"] == f"recipe:{recipe}" and result["samples_per_sec"] > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [("recipe:mr", "Did you mean mri?"), ("recipe:", "names no model"), ("recipe:ghn", "[recipes]")],
)
def test_a_wrong_name_or_a_missing_extra_is_explained(name, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    outcome = run_main(capsys, "fit", name)
    assert outcome.status == 2 and message in outcome.err


def test_the_recipes_use_only_public_names():
    for path in Path(recipes.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and "stepwatch" in ast.unparse(node):
                assert ast.unparse(node) == "import stepwatch as sw"
            if isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                assert owner != "sw" or node.attr in sw.__all__
                assert owner == "self" or node.attr[0] != "_" or node.attr.endswith(("__", "_replace")), path


@pytest.mark.parametrize("recipe", TINY)
def test_a_copy_of_the_folder_runs(recipe, options, monkeypatch):
    shutil.copytree(Path(recipes.__file__).parent, f"my_{recipe}")
    monkeypatch.syspath_prepend(Path.cwd())
    work = built(recipe, options, home=f"my_{recipe}")
    assert type(work.model).__module__.startswith(f"my_{recipe}.")
    assert fit(work, smoke=True)[1].steps == 1


@pytest.mark.parametrize(
    ("settings", "moved"), [({}, [0.3, 0.4]), ({"clip_grad": 1}, [0.6, 0.8]), ({"clip_mode": "value"}, [0.3, 0.4])]
)
def test_a_workloads_clipping_stands_unless_the_settings_have_their_own(settings, moved):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    work = sw.Workload(
        model=model,
        batches=[torch.tensor([[-3.0, -4.0]])],
        loss=lambda model, x: model(x).sum(),
        optimizer=lambda params: torch.optim.SGD(params, lr=1),
        clip_grad=0.5,
    )
    fit(work, settings=settings)
    assert model.weight[0].tolist() == pytest.approx(moved, rel=1e-5)
