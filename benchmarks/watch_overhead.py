"""What `watch`, `Meter` and the Lightning callback add to a step, beside their peers. Run it on an idle machine.

python benchmarks/watch_overhead.py [mlp] [paths] [resnet] [meter] [lightning]

TraceML is measured if `traceml_ai` can be imported. Each process has a speed of its own, a few percent from the next,
so each times watched and bare steps in random turns. The CPU time of a tool's own threads is added to its cost.
"""

import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median

SCRIPT = str(Path(__file__).absolute())
PROCESSES = 3
SETTLING_SECONDS = float(os.environ.get("SETTLING_SECONDS", 10))  # Early on, watch writes its log more often.
TURNS = {"mlp": (50, 100), "resnet": (100, 1)}  # How many of each kind, and the steps in one
ACCUMULATED = 4
GENERAL_PATH, ACCUMULATING = "watch without its fast path", f"watch with {ACCUMULATED} batches a step"


def workload(name):
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    if name == "mlp":
        model, shape, batch = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), (64,), 32
    else:
        from torchvision.models import resnet18

        model, shape, batch = resnet18(num_classes=10), (3, 64, 64), 4
    length = batch * TURNS[name][1]
    loader = DataLoader(TensorDataset(torch.randn(length, *shape), torch.randint(10, (length,))), batch)
    return model, torch.optim.SGD(model.parameters(), lr=0.001), loader


@contextmanager
def without_probe(model, optimizer, inputs):
    """Puts torch's own functions back. Calls without gradients mark the gap as evaluation, so that it is no stall."""
    import torch
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

    places = [(torch.nn.Module, "__call__"), (torch.autograd, "_engine_run_backward"), (type(optimizer), "step")]
    places += [(DataLoader, "__iter__"), (_BaseDataLoaderIter, "__next__")]
    wrappers = [(owner, name, getattr(owner, name)) for owner, name in places]
    torch.no_grad()(model)(inputs)
    for owner, name, wrapper in wrappers:
        assert "stepwatch" in wrapper.__code__.co_filename
        setattr(owner, name, wrapper.__wrapped__)
    yield
    for owner, name, wrapper in wrappers:
        setattr(owner, name, wrapper)
    torch.no_grad()(model)(inputs)


def in_turns(contenders, turns):
    """What each function returned in each turn, after two turns of warm-up."""
    results = {name: [] for name in contenders}
    for _ in range(turns + 2):
        for name in random.sample(list(contenders), len(contenders)):
            results[name].append(contenders[name]())
    return {name: values[2:] for name, values in results.items()}


def added(seconds, name):
    return median(own - bare for own, bare in zip(seconds[name], seconds["bare"], strict=True))


def train(tool, name):
    """Runs under the tool's launcher. TraceML's patches stay in place for its bare steps, which favours it."""
    import torch
    from torch.nn.functional import cross_entropy

    if tool == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")
    model, optimizer, loader = workload(name)

    clock = time.thread_time if name == "resnet" else time.perf_counter  # A long step is often interrupted.

    def epoch(mark=nullcontext):
        started = clock()
        for x, y in loader:
            with mark(model):
                optimizer.zero_grad()
                cross_entropy(model(x), y).backward()
                optimizer.step()
        return (clock() - started) / len(loader)

    def accumulating_epoch():
        started = clock()
        for number, (x, y) in enumerate(loader, 1):
            cross_entropy(model(x), y).backward()
            if number % ACCUMULATED == 0:
                optimizer.step()
                optimizer.zero_grad()
        return (clock() - started) / len(loader) * ACCUMULATED

    turns, steps = TURNS[name]
    if tool == ACCUMULATING:
        epoch, steps = accumulating_epoch, steps // ACCUMULATED
    elif tool == GENERAL_PATH:
        from stepwatch.monitor.fast_path import FastTracker
        from stepwatch.monitor.tracker import StepTracker

        for method in [each for each in vars(FastTracker) if callable(vars(StepTracker).get(each))]:
            delattr(FastTracker, method)

    def unwatched():
        with without_probe(model, optimizer, loader.dataset[:2][0]):
            return epoch()

    def watched():
        torch.no_grad()(model)(loader.dataset[:2][0])  # As before a bare turn, so that caches are in the same state.
        return epoch()

    contenders = {"bare": unwatched, "watched": watched}
    if tool == "TraceML":
        contenders = {"bare": epoch, "watched": lambda: epoch(traceml_ai.trace_step)}
    settled, early_turns = time.perf_counter() + (SETTLING_SECONDS if tool != "TraceML" and name == "mlp" else 0), 0
    while time.perf_counter() < settled:
        epoch()
        early_turns += 1
    before = time.process_time() - time.thread_time()
    seconds = in_turns(contenders, turns)
    threads = (time.process_time() - time.thread_time() - before) / (2 * (turns + 2) * steps)
    result = {"bare": median(seconds["bare"]), "added": added(seconds, "watched") + threads}
    Path(os.environ["RESULT"]).write_text(json.dumps({**result, "steps": (early_turns + turns + 2) * steps}))


def launch(tool, name):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stepwatch", "watch", "--out", "run", SCRIPT]
        if tool == "TraceML":
            command = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "run", SCRIPT]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "TRAIN": f"{tool}/{name}", "RESULT": f"{folder}/result"}
        if name == "resnet":  # Memory that glibc returns and faults in again makes steps vary by more than 1%.
            environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if not Path(folder, "result").exists():
            sys.exit(done.stdout + done.stderr)
        result = json.loads(Path(folder, "result").read_text())
        if tool != "TraceML":
            result["lost"] = result["steps"] - json.loads(Path(folder, "run/summary.json").read_text())["steps"]
        return result


def script_overhead(name, tools):
    results = {tool: [] for tool in tools}
    for _ in range(PROCESSES):
        for tool in tools:
            results[tool].append(launch(tool, name))
    costs = {tool: fmean(run["added"] for run in runs) for tool, runs in results.items()}
    for tool, runs in results.items():
        bare, each = fmean(run["bare"] for run in runs), ", ".join(f"{run['added'] * 1e6:+.0f}" for run in runs)
        print(f"{name}, {tool}: {costs[tool] * 1e6:+.1f} µs ({each}), {costs[tool] / bare:+.2%} of {bare * 1e6:.0f} µs")
    print(f"{name}, watch lost {sum(run.get('lost', 0) for runs in results.values() for run in runs)} steps")
    if "TraceML" in costs:
        print(f"{name}, watch over TraceML: {costs['watch'] / costs['TraceML']:.2f}")


def mlp():
    script_overhead("mlp", ["watch", "TraceML"] if find_spec("traceml_ai") else ["watch"])


def paths():
    script_overhead("mlp", [GENERAL_PATH, ACCUMULATING])


def resnet():
    script_overhead("resnet", ["watch"])


def meter():
    """One call, with the folding and writing that it leads to."""
    import torch
    from lightning.fabric.utilities.throughput import Throughput

    import stepwatch

    def timed(call, calls=20_000):
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - started) / calls

    def update():
        nonlocal batches
        batches += 1
        peer.update(time=time.perf_counter(), batches=batches, samples=32 * batches)

    batch, peer, batches = (torch.zeros(32, 64), torch.zeros(32)), Throughput(), 0
    with tempfile.TemporaryDirectory() as folder, stepwatch.Meter(out=folder) as own:
        contenders = {
            "bare": lambda: timed(lambda: None),
            "Meter.step(samples=32)": lambda: timed(lambda: own.step(samples=32)),
            "Meter.step(batch)": lambda: timed(lambda: own.step(batch)),
            "Lightning's Throughput.update": lambda: timed(update),
        }
        seconds = in_turns(contenders, 15)
    for name in list(contenders)[1:]:
        print(f"{name}: {added(seconds, name) * 1e6:.2f} µs")


def lightning():
    import lightning
    import torch
    from lightning.pytorch.callbacks import ThroughputMonitor
    from torch.nn.functional import cross_entropy

    from stepwatch.monitor.lightning import ThroughputCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer, self.loader = workload("mlp")
            self.times, self.flops_per_batch = [], 1

        def training_step(self, batch):
            self.times.append(time.process_time())
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return self.optimizer

    class Silent(ThroughputCallback):
        def on_fit_end(self, trainer, module):
            pass

    class Turns(lightning.Callback):
        """Gives each epoch of one run to one contender, once the run has settled."""

        def __init__(self, callbacks):
            self.callbacks, self.seconds, self.order = callbacks, {name: [] for name in callbacks}, []

        def on_train_start(self, trainer, module):
            time.sleep(SETTLING_SECONDS)
            self.began = time.process_time() - time.thread_time()

        def on_train_epoch_start(self, trainer, module):
            self.order = self.order or random.sample(list(self.callbacks), len(self.callbacks))
            self.name = self.order.pop()
            trainer.callbacks, self.started = [self, *self.callbacks[self.name]], time.thread_time()

        def on_train_epoch_end(self, trainer, module):
            self.seconds[self.name].append((time.thread_time() - self.started) / len(module.loader))
            self.in_threads = (time.process_time() - time.thread_time() - self.began) / trainer.global_step

    def fit(callbacks, epochs=3):
        module, logger = Module(), lightning.pytorch.loggers.logger.DummyLogger()
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=epochs, logger=logger, callbacks=callbacks, **quiet).fit(module, module.loader)
        return (module.times[-1] - module.times[-201]) / 200

    torch.set_num_threads(1)  # A second thread's spinning would count as CPU time.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        makers = {
            "bare": list,
            "ThroughputCallback": lambda: [Silent(out=tempfile.mkdtemp(dir=folder))],
            "Lightning's ThroughputMonitor": lambda: [ThroughputMonitor(lambda batch: len(batch[0]))],
        }
        early = in_turns({name: lambda make=make: fit(make()) for name, make in makers.items()}, 25)
        turns = Turns({name: make() for name, make in makers.items()})
        fit([*(callback for callbacks in turns.callbacks.values() for callback in callbacks), turns], 3 * 150)
        turns.callbacks["ThroughputCallback"][0].meter.close()
    settled = turns.seconds
    settled["ThroughputCallback"] = [seconds + turns.in_threads for seconds in settled["ThroughputCallback"]]
    for when, seconds in ("first second", early), ("settled", settled):
        for name in list(makers)[1:]:
            print(f"{name}, {when}: {added(seconds, name) * 1e6:+.0f} µs on {median(seconds['bare']) * 1e6:.0f} µs")


if __name__ == "__main__":
    if "TRAIN" in os.environ:
        train(*os.environ["TRAIN"].split("/"))
    else:
        for part in sys.argv[1:] or ["mlp", "paths", "resnet", "meter", "lightning"]:
            {"mlp": mlp, "paths": paths, "resnet": resnet, "meter": meter, "lightning": lightning}[part]()
