"""The time and size of an HTML report: of a million steps with stalls, and of a table of 1,600 models.

python benchmarks/report_cost.py
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepwatch as sw
from stepwatch.measure.device import Device


def million_steps(folder):
    """A real Meter's log, on a clock that is made up."""
    now, chance = [0.0], random.Random(0)
    meter = sw.Meter(warmup=10, out=folder / "run", device=Device(lambda: now[0]))
    for step in range(1_000_000):
        now[0] += chance.uniform(0.009, 0.011) + 5 * (step % 50_000 == 49_999)
        meter.step(samples=32)
    meter.close()
    return folder / "run"


def table(folder):
    chance = random.Random(0)
    rows = [
        f"model_{number},224,256,{chance.lognormvariate(7, 1):.2f},{chance.lognormvariate(3, 1):.2f}"
        for number in range(1600)
    ]
    path = folder / "table.csv"
    path.write_text("\n".join(["model,infer_img_size,infer_batch_size,infer_samples_per_sec,param_count", *rows, ""]))
    return path


if __name__ == "__main__":
    for make in (million_steps, table):
        with tempfile.TemporaryDirectory() as name:
            source, page = make(Path(name)), Path(name, "report.html")
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "stepwatch", "report", source, "--html", page], check=True, capture_output=True
            )
            print(f"{make.__name__}: {time.perf_counter() - started:.1f} s, {page.stat().st_size / 1e6:.2f} MB")
