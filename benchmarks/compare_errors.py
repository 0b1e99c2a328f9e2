"""How often `stepwatch compare` is wrong, beside back-to-back runs that get the same time.

python benchmarks/compare_errors.py [identical] [30] [5] [3] [5-cnn] [--no-baseline] [--log FILE] [--limit N]

All of it takes about two hours. Outcomes are appended to the log, and a second start does only what is missing.
"""

import argparse
import json
import math
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median

COMMAND = [sys.executable, "-m", "stepwatch"]
STEP_SECONDS, IMPORT_SECONDS = 0.04, 6
CASES = {
    "identical": ("cnn", 0, 12, 60),
    "30": ("transformer", 30, 15, 10),
    "5": ("transformer", 5, 60, 10),
    "3": ("transformer", 3, 180, 10),
    "5-cnn": ("cnn", 5, 60, 10),
}
"""The model, the planted percentage, the budget in seconds, and the number of comparisons."""
NEIGHBOUR = """
import random, time
while True:
    end = time.monotonic() + random.expovariate(1)
    while time.monotonic() < end:
        bytes(8_000_000).count(1)
    time.sleep(random.expovariate(1))
"""


def make(batch_size=32, slower=0, kind="cnn"):
    """Every step is drawn out by `slower` percent of its own time. The CNN spends much of that on page faults."""
    import torch
    from torch import nn
    from torch.nn import functional as F

    import stepwatch as sw

    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    started = 0.0

    def loss(model, batch):
        nonlocal started
        started = time.perf_counter()
        return F.cross_entropy(model(batch[0]), batch[1])

    def draw_out(*_):
        end = time.perf_counter() + (time.perf_counter() - started) * slower / 100
        while time.perf_counter() < end:
            pass

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, 1e-3)
        made.register_step_post_hook(draw_out)
        return made

    if kind == "transformer":
        layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10))
    batch = torch.randn(batch_size, *((3, 32, 32) if kind == "cnn" else (16, 128))), torch.randint(10, (batch_size,))
    return sw.Workload(model=model, batches=[batch], loss=loss, optimizer=optimizer)


def compare(*words):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*COMMAND, "compare", f"{__file__}:make", *map(str, words), "--out", folder],
            check=True,
            capture_output=True,
        )
        return json.loads(Path(folder, "summary.json").read_text())


def step_times(kind, batch_size, slower, seconds):
    """Of a hand-written loop, after ten steps of warm-up."""
    workload, times = make(batch_size, slower, kind), []
    optimizer, end = workload.optimizer(workload.model.parameters()), time.monotonic() + seconds
    while time.monotonic() < end or len(times) < 20:
        started = time.perf_counter()
        optimizer.zero_grad()
        workload.loss(workload.model, workload.batches[0]).backward()
        optimizer.step()
        times.append(time.perf_counter() - started)
    return times[10:]


def in_a_fresh_process(*arguments):
    import torch._dynamo  # noqa: F401 (once, before the fork)

    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(step_times, arguments)


def batch_for_the_step(kind):
    return round(16 * STEP_SECONDS / fmean(median(in_a_fresh_process(kind, 16, 0, 1)) for _ in range(3)))


def back_to_back(kind, batch_size, slower, seconds):
    """One process for A, then one for B, and Welch's test over their steps."""
    from scipy.stats import ttest_ind

    steps = [in_a_fresh_process(kind, batch_size, percent, seconds / 2) for percent in (0, slower)]
    speedup = fmean(steps[0]) / fmean(steps[1])
    is_significant = ttest_ind(*steps, equal_var=False).pvalue < 0.05
    return {"speedup": speedup, "verdict": "undecided" if not is_significant else "faster" if speedup > 1 else "slower"}


@contextmanager
def neighbour(is_noisy):
    process = subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) if is_noisy else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def one_outcome(case, number, batch_size, with_baseline):
    kind, slower, budget, _ = CASES[case]
    outcome = {"case": case, "batch_size": batch_size, "noisy": case == "identical" and number % 3 == 2}
    with neighbour(outcome["noisy"]):
        ours = compare(
            "--vs",
            f"model_kwargs.slower={slower}",
            "--budget",
            budget,
            "-b",
            batch_size,
            "--model-kwargs",
            f"kind={kind}",
        )
        if with_baseline:  # It too would have to import torch twice.
            outcome["back to back"] = back_to_back(
                kind, batch_size, slower, max(2, ours["elapsed_sec"] - IMPORT_SECONDS)
            )
    kept = {key: ours[key] for key in ("verdict", "speedup", "speedup_low", "speedup_high", "rounds", "elapsed_sec")}
    return outcome | {"step_ms": ours["arms"][0]["result"]["step_time_ms"], "compare": kept}


def report(case, outcomes):
    truth = 1 / (1 + CASES[case][1] / 100)
    ours = [outcome["compare"] for outcome in outcomes]
    print(
        f"{case}: {len(outcomes)} comparisons, {sum(outcome['noisy'] for outcome in outcomes)} with a neighbour, "
        f"step {median(outcome['step_ms'] for outcome in outcomes):.0f} ms, "
        f"median time {median(each['elapsed_sec'] for each in ours):.0f} s, "
        f"{sum(each['speedup_low'] <= truth <= each['speedup_high'] for each in ours)} intervals hold the truth"
    )
    for method in ("compare", "back to back"):
        if found := [outcome[method] for outcome in outcomes if method in outcome]:
            verdicts = Counter(each["verdict"] for each in found)
            error = math.sqrt(fmean(math.log(each["speedup"] / truth) ** 2 for each in found))
            print(f"  {method}: {dict(verdicts)}, error {error:.1%} rms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "stepwatch-compare-errors.jsonl"))
    parser.add_argument("--limit", type=int, default=1000, help="stop after this many new comparisons")
    options = parser.parse_args()
    done = [json.loads(line) for line in options.log.read_text().splitlines()] if options.log.exists() else []
    left = options.limit
    for case in options.cases:
        outcomes = [outcome for outcome in done if outcome["case"] == case]
        while left and len(outcomes) < CASES[case][3]:
            batch_size = outcomes[0]["batch_size"] if outcomes else batch_for_the_step(CASES[case][0])
            outcomes.append(one_outcome(case, len(outcomes), batch_size, not options.no_baseline))
            with options.log.open("a") as log:
                print(json.dumps(outcomes[-1]), file=log)
            left -= 1
        if outcomes:
            report(case, outcomes)


if __name__ == "__main__":
    main()
