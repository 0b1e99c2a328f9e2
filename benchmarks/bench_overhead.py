"""What `stepwatch bench` adds: to --help, to a step, and to a sweep. Run it on an idle machine.

python benchmarks/bench_overhead.py [help] [step] [sweep] [coverage]
"""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median, stdev

COMMAND = [sys.executable, "-m", "stepwatch"]
SMALL_MODELS = [
    "resnet10t", "resnet18", "mobilenetv3_small_050", "mobilenetv2_050", "lcnet_050",
    "regnetx_002", "tinynet_e", "mnasnet_small", "convnext_atto", "efficientnet_lite0",
]  # fmt: skip


def seconds_of(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def help_time():
    commands = {"python alone": [sys.executable, "-c", ""]}
    commands |= {" ".join(words): COMMAND + words for words in (["--help"], ["bench", "--help"])}
    for title, command in commands.items():
        print(f"{title}: {median(seconds_of(command) for _ in range(11)):.3f} s")


def step_time():
    """The timed window against a hand-written loop on the same model and optimizer, in random turns."""
    import timm
    import torch
    from torch import nn
    from torch.nn import functional as F

    import stepwatch as sw
    from stepwatch.engine.step import Step
    from stepwatch.measure.device import find_device
    from stepwatch.measure.recorder import Recorder
    from stepwatch.worker.timing import Timer

    device = find_device()
    mlp = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    for title, model, shape, steps, turns in [
        ("64-32-10 MLP", mlp, (32, 64), 100, 200),
        ("ResNet-18", timm.create_model("resnet18"), (8, 3, 64, 64), 2, 100),
    ]:
        inputs, labels = torch.randn(shape, device=device.torch), torch.randint(10, shape[:1], device=device.torch)
        workload = sw.Workload(
            model=model,
            batches=[(inputs, labels)],
            loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
            optimizer=lambda params: torch.optim.SGD(params, 1e-4),
        )
        step = Step(workload, sw.Settings(), device)

        def by_hand(model=model, optimizer=step.optimizer, inputs=inputs, labels=labels, steps=steps):
            device.synchronize()
            started = time.perf_counter()
            for _ in range(steps):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            device.synchronize()
            return (time.perf_counter() - started) / steps

        def by_bench(step=step, batches=((inputs, labels),), count=sw.Count(shape[0]), steps=steps):  # noqa: B008
            timer = Timer(Recorder(device))
            wanted = timer.run(range(steps), "timing")
            while True:
                try:
                    next(wanted)
                except StopIteration as end:
                    return fmean(each.seconds for each in end.value)
                step(batches)
                timer.recorder.end_step(count)

        times = {by_hand: [], by_bench: []}
        for _ in range(turns + 5):
            for loop in random.sample(list(times), 2):
                times[loop].append(loop())
        pairs = list(zip(times[by_hand], times[by_bench], strict=True))[5:]
        logs = [math.log(ours / theirs) for theirs, ours in pairs]
        print(
            f"{title}: by hand {median(times[by_hand]) * 1e6:,.0f} µs a step; "
            f"bench {median(ours - theirs for theirs, ours in pairs) * 1e6:+.1f} µs (median), "
            f"ratio {math.exp(fmean(logs)):.3f} ± {2 * stdev(logs) / math.sqrt(len(logs)):.3f}"
        )


def sweep_time():
    """All of the command's wall time, imports included, less building the models and running their steps."""
    with tempfile.TemporaryDirectory() as folder:
        listed = Path(folder, "models.txt")
        listed.write_text("\n".join(SMALL_MODELS))
        spellings = {
            "timm's spelling": ["--model-list", listed, "--num-warm-iter", "2", "--num-bench-iter", "5"],
            "three repeats": [*SMALL_MODELS, "--budget", "0.1"],
        }
        for number, (title, words) in enumerate(spellings.items()):
            out = Path(folder, str(number))
            wall = seconds_of([*COMMAND, "bench", *words, "-b", "2", "--img-size", "64", "--out", out])
            records = [json.loads(line) for line in (out / "trials.jsonl").read_text().splitlines()]
            trials, once = [each["measurements"][0] for each in records], wall - sum(t["wall_seconds"] for t in records)
            work = sum(
                trial["build_seconds"] + trial["timing"]["warmup_seconds"] + trial["timing"]["window"]["seconds"]
                for trial in trials
            )
            counting = sum(trial["counting_seconds"] for trial in trials)
            print(
                f"{title}: {wall:.1f} s in all; {(wall - work) / len(SMALL_MODELS):.2f} s a model outside building "
                f"and timed or warm-up steps, of which {counting / len(SMALL_MODELS):.2f} s is counting FLOPs; "
                f"{(wall - work - once) / len(SMALL_MODELS):.2f} s without the command's start of {once:.1f} s"
            )


def coverage(runs=20):
    """How often the interval of one run holds the mean of the other runs of the same command."""
    import stepwatch as sw

    with tempfile.TemporaryDirectory() as folder:
        results = [sw.bench("demo:cnn", bench="train", out=Path(folder, str(run))).results[0] for run in range(runs)]
    total = sum(result.samples_per_sec for result in results)
    covered = sum(
        result.samples_per_sec_low <= (total - result.samples_per_sec) / (runs - 1) <= result.samples_per_sec_high
        for result in results
    )
    width = median(result.samples_per_sec_high / result.samples_per_sec - 1 for result in results)
    print(f"{covered} of {runs} intervals hold the others' mean; median half-width {width:.0%}")


if __name__ == "__main__":
    parts = {"help": help_time, "step": step_time, "sweep": sweep_time, "coverage": coverage}
    for part in sys.argv[1:] or parts:
        parts[part]()
