"""What Trainer and its peers add to a step of a 64-32-10 MLP, over a hand-written loop. Run it on an idle machine.

python benchmarks/fit_overhead.py [TURNS]

Peers that are not installed (lightning, pytorch-ignite, accelerate) are left out. Trainer has its default metering,
logging, progress and guard. The peers have theirs switched off.
"""

import contextlib
import importlib.util
import io
import logging
import math
import random
import sys
import tempfile
import time
import warnings
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

import stepwatch as sw

WARM_UP, STEPS, STRETCH = 100, 600, 20
SETTLING_SECONDS = 20
"""The meter writes its log ten times a second at first, and once a second from then on."""


class Timed:
    """One batch over and over. Its reader is timed from in here, without set-up, and all readers alike.

    A machine's speed drifts by more than is to be measured, so each stretch is followed by one of the plain loop.
    """

    def __init__(self, turns, idle_seconds):
        self.batch = torch.randn(32, 64), torch.randint(10, (32,))
        self._turns, self._idle_seconds = turns, idle_seconds
        self.timings = []
        """For each turn, in microseconds: what the reader adds to a step, and the plain step."""

    def __len__(self):
        return WARM_UP + self._turns * STEPS + 1

    def __iter__(self):
        model = mlp()
        optimizer, stretch = sgd(model.parameters()), [self.batch] * STRETCH
        time.sleep(self._idle_seconds)
        by_hand(model, stretch, optimizer)
        yield from [self.batch] * WARM_UP
        for _ in range(self._turns):
            own = plain = 0.0
            for _ in range(STEPS // STRETCH):
                started = time.perf_counter()
                yield from stretch
                turned = time.perf_counter()
                by_hand(model, stretch, optimizer)
                own, plain = own + turned - started, plain + time.perf_counter() - turned
            self.timings.append(((own - plain) / STEPS * 1e6, plain / STEPS * 1e6))
        yield self.batch


def mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def sgd(parameters):
    return torch.optim.SGD(parameters, 1e-3)


def by_hand(model, batches, optimizer=None):
    optimizer = optimizer or sgd(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()


def without_ranges(model, batches):
    """Trainer leaves out the profiler ranges around an optimizer's methods. This shows how much that makes up for."""
    optimizer, parameters = sgd(model.parameters()), list(model.parameters())
    update = type(optimizer).step.__wrapped__
    for batch in batches:
        for parameter in parameters:
            parameter.grad = None
        loss(model, batch).backward()
        update(optimizer)


def stepwatch(model, batches):
    workload = sw.Workload(model=model, batches=batches, loss=loss, optimizer=sgd)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        sw.Trainer(workload, sw.Settings(device="cpu"), out=folder).fit()


def fabric(model, batches):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    for batch in batches:
        optimizer.zero_grad()
        fabric.backward(loss(model, batch))
        optimizer.step()


def ignite(model, batches):
    from ignite.engine import create_supervised_trainer

    create_supervised_trainer(model, sgd(model.parameters()), F.cross_entropy, device="cpu").run(batches)


def accelerate(model, batches):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(loss(model, batch))
        optimizer.step()


def lightning(model, batches):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch):
            return loss(self.model, batch)

        def configure_optimizers(self):
            return sgd(self.parameters())

    module = Module()
    module.model = model
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(accelerator="cpu", max_epochs=1, **off).fit(module, batches)


PEERS = [(fabric, "lightning"), (ignite, "ignite"), (accelerate, "accelerate"), (lightning, "lightning")]


def run(loop, turns=1, idle_seconds=0):
    """The timings, and the weights."""
    torch.manual_seed(0)
    model, batches = mlp(), Timed(turns, idle_seconds)
    loop(model, batches)
    return batches.timings, model[0].weight


def with_interval(values):
    """The median, and the order statistics that hold it with 95% confidence."""
    ordered, outside = sorted(values), max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    return f"{median(values):+6.1f} µs ({ordered[outside]:+.1f} to {ordered[-1 - outside]:+.1f})"


def main(turns=13):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    loops = [
        by_hand,
        without_ranges,
        stepwatch,
        *(loop for loop, package in PEERS if importlib.util.find_spec(package)),
    ]
    expected = run(by_hand)[1]
    for loop in loops:
        assert torch.equal(run(loop)[1], expected), f"{loop.__name__} trains differently"
    timings = {loop.__name__: [] for loop in loops}
    for _ in range(turns):
        for loop in random.sample(loops, len(loops)):
            timings[loop.__name__] += run(loop)[0]
    timings["stepwatch, first second"] = timings.pop("stepwatch")
    timings["stepwatch, settled"] = run(stepwatch, 2 * turns, SETTLING_SECONDS)[0]

    base = median(plain for timed in timings.values() for _, plain in timed)
    print(f"A plain step takes {base:.0f} µs; torch {torch.__version__}, {turns} turns of {STEPS} steps. Added to it:")
    # Scaled to the usual plain step, since all costs drift with the machine's speed.
    added = {name: [extra * base / plain for extra, plain in timed] for name, timed in timings.items()}
    for name, extras in added.items():
        of_fabric = f", {median(extras) / median(added['fabric']):.2f} of Fabric's" if "fabric" in added else ""
        print(f"{name:24} {with_interval(extras)}{of_fabric}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
