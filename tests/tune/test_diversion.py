"""However a trial's Python code goes about it, the files that were there before it stay as they were."""

import os
import subprocess
import sys
from pathlib import Path

WAYS = """
import os, shutil, sys, tempfile
from pathlib import Path
from stepwatch.worker.diversion import divert_checkpoints

divert_checkpoints(Path(sys.argv[1]))

for move in (shutil.move, os.rename, os.replace, os.renames, lambda old, new: Path(old).rename(new)):
    move("out", "out.old")
    os.makedirs("out")
shutil.rmtree(b"out")
for entry in os.scandir("out/deep"):
    os.remove(entry)
os.remove(b"out/notes.txt")
os.rename(b"out/notes.txt", b"moved.txt")
assert Path("moved.txt").read_text() == "real"

with open("out/notes.txt", "r+") as file:
    file.write("d")
assert Path("out/notes.txt").read_text() == "deal"
with open(os.open("out/deep/best.pth", os.O_WRONLY | os.O_TRUNC), "w") as file:
    file.write("trial")
assert Path("out/deep/best.pth").read_text() == "trial"

with tempfile.TemporaryDirectory(dir=".") as own:
    Path(own, "log.txt").write_text("trial")
    os.rename(own, "own")
    assert Path("own/log.txt").read_text() == "trial"
    os.rename("own", own)
"""


def test_earlier_output_stays_in_place(tmp_path):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    real = [work / "out" / "notes.txt", work / "out" / "deep" / "best.pth"]
    real[1].parent.mkdir(parents=True)
    scratch.mkdir()
    for path in real:
        path.write_text("real")
        os.utime(path, (0, 0))
    trial = subprocess.run([sys.executable, "-c", WAYS, scratch], cwd=work, capture_output=True, text=True)
    assert trial.returncode == 0, trial.stderr
    assert set(work.rglob("*")) == {*real, *(path.parent for path in real)}
    assert set(map(Path.read_text, real)) == {"real"}
