import os
import re
import sys

import pytest

from stepwatch.views.fit_progress import FitProgress, Status

STATUS = Status(
    step=100,
    total_steps=700,
    epoch=0,
    epochs=7,
    averages={"loss": 0.5, "top1": 81.25, "[red]\x1b[2J": 1.0},
    learning_rate=1e-3,
    samples_per_sec=1234.0,
    seconds_left=300.0,
    share_done=1 / 7,
    peak_memory_bytes=3 * 2**30,
)


def on_terminal(columns, monkeypatch):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, side = pty.openpty()
    termios.tcsetwinsize(side, (24, columns))
    with monkeypatch.context() as patch, os.fdopen(side, "w") as stream, os.fdopen(screen, "rb", 0) as shown:
        patch.setattr(sys, "stderr", stream)
        patch.setenv("TERM", "xterm")
        FitProgress(quiet=False).show(STATUS)
        stream.write("END\n")
        stream.flush()
        text = ""
        while "END" not in text:
            text += shown.read(4096).decode()
    return re.sub(r"\x1b\[[KJA]|\r", "", text.partition("END")[0]).split("\n")


def test_an_ordinary_terminal_shows_loss_rate_speed_time_and_memory(monkeypatch):
    assert on_terminal(80, monkeypatch) == [
        "[#-----------]  epoch 1/7  step 100/700  5 min left  1,230 samples/s",
        r"loss 0.5000  lr 0.001  peak 3.00 GiB  top1 81.25  [red]\x1b[2J 1.000",
    ]


@pytest.mark.parametrize("columns", [10, 40, 200])
def test_the_bar_never_wraps_and_a_terms_name_stays_text(columns, monkeypatch):
    lines = on_terminal(columns, monkeypatch)
    assert all(0 < len(line) < columns and "\x1b" not in line for line in lines)
    assert ("[red]" in lines[1]) == (columns == 200)
