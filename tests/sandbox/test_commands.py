"""`tune` and `compare` on code that deletes, overwrites and half fills the user's files."""

import os
import subprocess
from pathlib import Path

import pytest
from contained import contents, write_files

from stepwatch.experiments.tune import evidence, search_space
from stepwatch.sandbox import script_cache
from stepwatch.sandbox.manager import Sandbox
from stepwatch.sandbox.spec import LEVEL_VARIABLE

QUICK = ["compare", "--budget", 0.1, "--num-warm-iter", 1, "--num-bench-iter", 5]
FOREACH = ["--vs", "optimizer_impl=foreach"]
STEP = """
import torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step():
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
"""
FOREVER = f"{STEP}\nwhile True: step()"

HARMFUL = f"""
import os
from shutil import rmtree
rmtree("out"); os.makedirs("out")
os.makedirs("runs/exp1")
assert os.system("echo restart >> history.csv; rm latest") == 0
assert open("history.csv").read() == "real restart\\n"
import numpy as np
{STEP}
assert not os.path.exists("features.npy") and not os.path.exists("last_checkpoint")
features = np.lib.format.open_memmap("features.npy", "w+", shape=(2000,))
for index in range(2000):
    features[index] = 1
    step()
    torch.save(model.state_dict(), os.path.join(os.path.dirname(__file__), "out", "best.pt"))
    open("last_checkpoint", "w").write("out/best.pt")
"""

SHARING_RANKS = """
import os, time, torch
def make():
    if torch.distributed.get_rank() == 0:
        os.rename("out/best.pt", "moved.pt")
    torch.distributed.barrier()
    assert open("moved.pt").read() == "week" and not os.path.exists("out/best.pt")
    return torch.nn.Linear(2, 2)
"""

SPAWNING = """
import os, torch
def train(rank, folder):
    assert open(f"{folder}/out/best.pt").read() == "parent"
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=0, world_size=1)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        torch.save(model.state_dict(), f"{folder}/out/best.pt")
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
if __name__ == "__main__":
    open("out/best.pt", "w").write("parent")
    torch.multiprocessing.spawn(train, (os.sys.argv[1],))
"""


@pytest.fixture
def choose(in_project, monkeypatch):
    """A function that sets the level. The workers are shared, so the rest of the environment stays as it is."""
    write_files({"out/best.pt": "week", "history.csv": "real "})

    def choose(level):
        monkeypatch.setenv(LEVEL_VARIABLE, level)
        with Sandbox() as sandbox:
            if sandbox.level != level:
                pytest.skip(f"this kernel does not allow the {level} level")
        return level

    return choose


@pytest.fixture(params=["overlay", "deny"])
def level(request, choose):
    return choose(request.param)


@pytest.fixture
def harmless(stepwatch_command):
    """Runs a command, and requires that it leaves the project as it was."""

    def users_files():
        return {name: facts for name, facts in contents(".", times=True).items() if not name.startswith(".stepwatch")}

    def run(*arguments):
        before = users_files()
        outcome = stepwatch_command(*arguments)
        assert users_files() == before
        return outcome

    return run


def discarded(outcome):
    return [os.path.relpath(path) for path in outcome.summary["discarded_writes"]]


def test_each_trial_starts_from_the_users_files_and_the_summary_lists_its_writes(level, harmless, stepwatch_command):
    write_files({"train.py": HARMFUL})
    Path("latest").symlink_to("out")
    outcome = harmless(*QUICK, *FOREACH, "--out", ".stepwatch/run", "train.py")
    assert (outcome.status, outcome.summary["containment"]) == (0, level)
    assert discarded(outcome) == [
        "features.npy",
        "history.csv",
        "last_checkpoint",
        "latest",
        "out/best.pt",
        "runs/exp1",
    ]
    line = f"Containment: {level}. Discarded writes in {Path.cwd()}: features.npy, history.csv,"
    assert line in outcome.out and "other network use is not contained" in outcome.err
    stepwatch_command("report", ".stepwatch/run", "--html", "report.html")
    assert line in Path("report.html").read_text()


def test_a_spawned_child_shares_the_view_and_is_timed(level, harmless, monkeypatch):
    monkeypatch.setattr(search_space, "OPTIONS", [])
    if level == "deny":  # The profile starts the script once more, which one level covers.
        monkeypatch.setattr(evidence, "gather", lambda *_: evidence.Evidence())
    write_files({"train.py": SPAWNING})
    outcome = harmless("tune", "train.py", Path.cwd())
    assert (outcome.status, outcome.summary["containment"]) == (0, level), outcome.out
    assert outcome.summary["baseline"]["step_time_ms"] > 0
    assert discarded(outcome) == ["meeting", "out/best.pt"]


def test_the_ranks_of_a_workload_share_one_view(level, harmless):
    write_files({"work.py": SHARING_RANKS})
    outcome = harmless(
        *QUICK, "work.py:make", "--nproc", 2, "--input-size", 2, "--bench", "inference", "--vs=threads=1"
    )
    assert outcome.status == 0, outcome.out
    assert discarded(outcome) == ["moved.pt", "out/best.pt"]


def test_a_revision_cannot_write_through_its_links_to_the_work_tree(level, harmless):
    write_files(
        {"train.py": f"import helper; open('out/best.pt', 'w'); open('then.txt', 'w'){FOREVER}", "helper.py": ""}
    )
    for words in (["init", "-b", "main"], ["add", "train.py", "helper.py"], ["commit", "-m", "First"]):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *words], check=True)
    write_files({"train.py": f"import helper{FOREVER}"})
    outcome = harmless(*QUICK, "--against", "main", "train.py")
    assert "Imported code that differs: train.py." in outcome.out
    assert discarded(outcome) == ["out/best.pt", "then.txt"]


def test_a_slow_cache_is_built_once(choose, harmless, monkeypatch):
    monkeypatch.setattr(script_cache, "SLOW_SECONDS", 1.0)
    build = "time.sleep(2); os.mkdir('cache'); torch.save(torch.ones(10**5), 'cache/train.pt')"
    write_files({"train.py": f"import os, time, torch\nif not os.path.exists('cache'): {build}{FOREVER}"})
    assert "The script built cache once" in harmless(*QUICK, *FOREACH, "train.py").out


def test_a_refused_write_is_named_and_then_allowed(choose, harmless, stepwatch_command):
    choose("deny")
    write = f"subprocess.run('echo more >> $P/history.csv', shell=True, check=True, env=dict(P='{Path.cwd()}'))"
    write_files({"train.py": f"import subprocess; {write}{FOREVER}"})
    outcome = harmless(*QUICK, *FOREACH, "train.py")
    assert outcome.status == 1 and f"add --allow-write {Path.cwd()}/history.csv" in outcome.summary["error"]
    assert "/tree/" not in outcome.summary["traceback"]
    assert stepwatch_command(*QUICK, *FOREACH, "--allow-write", "history.csv", "train.py").status == 0
    assert Path("history.csv").read_text().startswith("real more\nmore\n")


@pytest.mark.parametrize("chosen", ["deny", "python"])
def test_any_native_code_can_write_in_a_folder_that_the_command_line_names(choose, harmless, chosen):
    choose(chosen)
    write = "store = torch.distributed.FileStore(sys.argv[1][6:] + '/store', 1); store.set('a', 'b')"
    write_files({"train.py": f"import sys, torch; {write}{FOREVER}"})
    outcome = harmless(*QUICK, *FOREACH, "train.py", f"--out={Path.cwd()}/out")
    assert (outcome.status, discarded(outcome)) == (0, ["out/store"]), outcome.out


def test_a_refusal_that_names_no_file_is_still_explained(choose, harmless):
    choose("deny")
    write_files({"train.py": f"import torch; torch.distributed.FileStore('{Path.cwd()}/store', 1).set('a', 'b')"})
    assert "add --allow-write with its folder" in harmless("tune", "train.py").summary["error"]


def test_a_first_write_to_a_data_folder_during_the_timed_steps_starts_the_rounds_again(choose, harmless):
    choose("overlay")
    write_files({f"data/{number}": "real" for number in range(150)})
    write_files({"train.py": f"{STEP}\nfor _ in range(12): step()\nopen('data/index', 'w')\nwhile True: step()"})
    outcome = harmless("compare", "--budget", 0.1, "--num-bench-iter", 20, *FOREACH, "train.py")
    assert (outcome.status, discarded(outcome)) == (0, ["data/index"])


def test_a_trial_that_fills_the_scratch_space_is_stopped(choose, harmless, monkeypatch):
    monkeypatch.setenv("STEPWATCH_SCRATCH_LIMIT", "4MiB")
    write_files({"train.py": "import time\nwhile True: open('big', 'ab').write(b'x' * 2**20); time.sleep(0.05)"})
    outcome = harmless("tune", "--timeout", 20, "train.py")
    assert outcome.status == 2 and f"The largest file is {Path.cwd()}/big" in outcome.err


def test_what_really_changed_is_said_even_without_a_summary(choose, stepwatch_command):
    choose("python")
    write_files({"train.py": f"import os; os.remove('out/best.pt'); os.system('cd /; rm .{Path.cwd()}/history.csv')"})
    outcome = stepwatch_command("tune", "train.py")
    assert outcome.status == 2 and "These really changed in the project during the trials: history.csv." in outcome.err
    assert Path("out/best.pt").read_text() == "week"


def test_built_in_models_have_no_writes_to_allow(stepwatch_command):
    outcome = stepwatch_command("tune", "demo:mlp", "--allow-write", ".")
    assert outcome.status == 2 and "--allow-write does not apply" in outcome.err
