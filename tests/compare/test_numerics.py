"""What `compare` says of B's numerics, in real processes. One round is enough for that."""

import subprocess
from pathlib import Path

import pytest

from stepwatch.experiments import interleave
from stepwatch.experiments.running_arm import RunningArm

SCRIPT = """
import random, time
import numpy, torch
from torch import nn

body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
head = nn.Linear(8, 1)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
for step in range(100):
    inputs = torch.randn(16, 8)
    optimizer.zero_grad()
    features = body(inputs)
    loss = (head(features) - inputs[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
"""
BODY = ["body.0.weight", "body.0.bias", "body.2.weight", "body.2.bias"]
QUICK = ["compare", "--budget", 0.1, "--num-warm-iter", 1, "--num-bench-iter", 2]

DETACHED = {"body(inputs)": "body(inputs).detach()"}
UNSEEDED = {"torch.randn(16, 8)": "torch.tensor(numpy.random.default_rng().random((16, 8), 'f'))"}
DROPOUT = {"nn.Tanh()": "nn.Dropout(0.2)"}
ZERO_HEAD = {"optimizer = ": "nn.init.zeros_(head.weight)\noptimizer = "}


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """The letters of the arms that were started for a check, or for a look."""
    letters, start = [], RunningArm.__init__

    def counted(arm, launcher, spec, seat, deadline):
        letters.extend("ABC"[spec.number] if spec.check else "")
        assert not (spec.check and seat), "Another interpreter may put a set in another order"
        start(arm, launcher, spec, seat, deadline)

    monkeypatch.setattr(RunningArm, "__init__", counted)
    monkeypatch.setattr(interleave, "MIN_ROUNDS", 1)
    return letters


def edited(text, *edits):
    for old, new in (pair for each in edits for pair in each.items()):
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.fixture
def compared(stepwatch_command):
    def compare(edit, both=()):
        Path("a.py").write_text(edited(SCRIPT, dict(both)))
        Path("b.py").write_text(edited(SCRIPT, dict(both), edit))
        outcome = stepwatch_command(*QUICK, "--vs", "b.py", "a.py")
        [change] = outcome.summary["comparisons"]
        assert (outcome.status, outcome.summary["numerics"]) == (0, change["numerics"])
        return change

    return compare


def test_an_edit_that_stops_the_body_from_learning(stepwatch_command, checks):
    Path("train.py").write_text(SCRIPT)
    for words in (["init", "-b", "main"], ["add", "train.py"], ["commit", "-m", "First"]):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *words], check=True)
    Path("train.py").write_text(edited(SCRIPT, DETACHED))
    outcome = stepwatch_command(*QUICK, "--against", "main", "--markdown", "m.md", "train.py")
    assert (outcome.status, outcome.summary["numerics"], "".join(checks)) == (0, "different", "ABAB")
    assert outcome.summary["comparisons"][0]["differing_gradients"] == BODY
    assert f"B's gradients differ. Unlike A, it gives none to {', '.join(BODY)}." in outcome.out
    stepwatch_command("report", outcome.summary["folder"], "--html", "r.html")
    assert all("Numerics of B: different" in Path(name).read_text() for name in ("m.md", "r.html"))


@pytest.mark.parametrize(
    ("edit", "level"),
    [
        ({"import random": "# Edited\nimport random"}, "exact"),
        ({".square().mean()": ".square().div(3).sum() * (3 / 16)"}, "close"),
        ({"[*body.parameters(), *head.parameters()]": "[*head.parameters(), *body.parameters()]"}, "close"),
        ({"body(inputs)": "torch.autocast('cpu', torch.bfloat16)(body)(inputs).float()"}, "mixed"),
    ],
)
def test_a_sound_edit_costs_no_further_start(compared, checks, edit, level):
    change = compared(edit, DROPOUT if level == "exact" else {})
    assert (change["numerics"], change["differing_gradients"], checks) == (level, [], ["A", "B"])


@pytest.mark.parametrize(
    ("edit", "both", "differing"),
    [
        ({"*body.parameters(), ": ""}, {}, BODY),
        (DETACHED, ZERO_HEAD, BODY),  # In the first step, the body's gradients are 0 in A too.
        ({"loss.backward()": "loss.backward(); head.bias.grad *= 2"}, DROPOUT, ["head.bias"]),
        ({", 0.1)": ", 0.2)"}, {}, []),
    ],
)
def test_the_weights_whose_gradients_differ_are_named(compared, edit, both, differing):
    change = compared(edit, both)
    assert (change["numerics"], change["differing_gradients"]) == ("different", differing)


@pytest.mark.parametrize(
    ("edit", "both", "reason"),
    [
        ({}, UNSEEDED, "Two runs of A differ"),
        ({}, ZERO_HEAD | {"inputs[:, :1]": "(step and random.SystemRandom().random() or 1)"}, "Two runs of A differ"),
        ({}, {"body = ": "torch.seed()\nbody = "}, "other weights"),
        ({"head(features)": "head(features * (1 + random.SystemRandom().random()))"}, {}, "Two runs of B differ"),
        ({"optimizer.zero_grad()": "optimizer.zero_grad(); torch.rand(1)"}, {}, "other random numbers"),
        ({"Dropout(0.2)": "Dropout(0.5)"}, DROPOUT, "With dropout off, B agrees"),
        ({"nn.Tanh()": "nn.Linear(8, 8)"}, {}, "another model"),
        ({"randn(16": "randn(32"}, {}, "another batch size"),
    ],
)
def test_what_chance_or_other_work_explains_is_unverified(compared, edit, both, reason):
    change = compared(edit, both)
    assert (change["numerics"], change["differing_gradients"]) == ("unverified", [])
    assert reason in change["numerics_reason"]


@pytest.mark.parametrize(("rate", "level"), [(0.2, "close"), (0.3, "unverified")])
def test_other_masks_at_the_same_rates_are_close(compared, rate, level):
    edit = {"body = ": "import stepwatch\nstepwatch.apply(fast_dropout=True)\nbody = ", "(0.2)": f"({rate})"}
    change = compared(edit, DROPOUT | {"randn(16, 8)": "ones(512, 8)"})
    assert change["numerics"] == level and "dropout off" in change["numerics_reason"]


def test_lost_gradients_are_named_even_where_nothing_can_be_verified(compared):
    change = compared(DETACHED, UNSEEDED)
    assert (change["numerics"], change["without_gradients"]) == ("unverified", BODY)


def test_a_script_too_short_for_five_steps_is_checked_on_one(compared):
    assert compared({}, {"range(100)": "range(6)"})["numerics"] == "exact"


WORK = """
import torch, stepwatch as sw
from torch import nn

def make(stops=False, scale=1, fails=False):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))

    def loss(model, batch):
        assert not fails or torch.initial_seed() < 2, "A seed that only a check gives"
        hidden = model[0](batch)
        return scale * model[1](hidden.detach() if stops else hidden).square().mean()

    return sw.Workload(model=model, batches=[torch.randn(3, 4)], loss=loss, optimizer=torch.optim.SGD)
"""


def test_workloads_are_checked_once_each_where_they_can_be(stepwatch_command, checks):
    Path("work.py").write_text(WORK)
    outcome = stepwatch_command(*QUICK, "work.py:make", "--vs", "precision=amp_bfloat16", "--vs", "threads=1")
    assert [each["numerics"] for each in outcome.summary["comparisons"]] == ["mixed", "exact"]
    assert checks == ["A", "B", "C"]
    checks.clear()
    assert stepwatch_command(*QUICK, "demo:mlp", "demo:cnn", "-b", 2).summary["numerics"] == "unverified" and not checks


@pytest.mark.parametrize(
    ("change", "mode", "level", "differing"),
    [
        ("stops=true", "train", "different", ["0.weight", "0.bias"]),
        ("scale=2", "inference", "different", []),
        ("fails=true", "train", "unverified", []),
    ],
)
def test_a_changed_workload(stepwatch_command, change, mode, level, differing):
    Path("work.py").write_text(WORK)
    outcome = stepwatch_command(*QUICK, "work.py:make", "--bench", mode, "--vs", f"model_kwargs.{change}")
    [found] = outcome.summary["comparisons"]
    assert (outcome.status, found["numerics"], found["differing_gradients"]) == (0, level, differing)
