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


class Timed:
    """One batch over and over. Its reader is timed from in here, without set-up, and all readers alike.

    A machine's speed drifts by more than is to be measured, so each stretch is followed by one of the plain loop.
    """

    def __init__(self):
        self.batch = torch.randn(32, 64), torch.randint(10, (32,))
        self.own_seconds = self.plain_seconds = 0.0

    def __len__(self):
        return WARM_UP + STEPS + 1

    def __iter__(self):
        model = mlp()
        optimizer, stretch = sgd(model.parameters()), [self.batch] * STRETCH
        by_hand(model, stretch, optimizer)
        yield from [self.batch] * WARM_UP
        for _ in range(STEPS // STRETCH):
            started = time.perf_counter()
            yield from stretch
            turned = time.perf_counter()
            by_hand(model, stretch, optimizer)
            self.own_seconds += turned - started
            self.plain_seconds += time.perf_counter() - turned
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


def turn(loop):
    """The microseconds that it adds to a step, those of a plain step, and the weights."""
    torch.manual_seed(0)
    model, batches = mlp(), Timed()
    loop(model, batches)
    own, plain = (seconds / STEPS * 1e6 for seconds in (batches.own_seconds, batches.plain_seconds))
    return own - plain, plain, model[0].weight


def with_interval(values):
    """The median, and the order statistics that hold it with 95% confidence."""
    ordered, outside = sorted(values), max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    return f"{median(values):+6.1f} µs ({ordered[outside]:+.1f} to {ordered[-1 - outside]:+.1f})"


def main(turns=21):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    loops = [by_hand, stepwatch, *(loop for loop, package in PEERS if importlib.util.find_spec(package))]
    expected = turn(by_hand)[2]
    for loop in loops:
        assert torch.equal(turn(loop)[2], expected), f"{loop.__name__} trains differently"
    results = {loop: [] for loop in loops}
    for _ in range(turns):
        for loop in random.sample(loops, len(loops)):
            results[loop].append(turn(loop))
    base = median(plain for timed in results.values() for _, plain, _ in timed)
    print(f"A plain step takes {base:.0f} µs; torch {torch.__version__}, {turns} turns of {STEPS} steps. Added to it:")
    added = {loop: [extra for extra, _, _ in timed] for loop, timed in results.items()}
    for loop, extras in added.items():
        print(f"{loop.__name__:11} {with_interval(extras)}")
    if fabric in added:
        print(f"Trainer adds {median(added[stepwatch]) / median(added[fabric]):.2f} of Fabric's (target: at most 0.5)")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
