"""Identical 64-32-10 MLPs through Trainer, against two hand-written loops over them. Run it on an idle machine.

python benchmarks/fit_ensemble.py [TURNS]
"""

import random
import sys
import tempfile
import time
from functools import partial
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

import stepwatch as sw

WARM_UP, STEPS = 10, 60
TARGETS = {8: 2, 32: 4}
OPTIMIZERS = {"SGD": partial(torch.optim.SGD, lr=0.01), "AdamW": partial(torch.optim.AdamW, lr=1e-3)}


class Timed:
    """The same batches for every reader, which is timed without its set-up."""

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        batch = torch.randn(32, 64, generator=generator), torch.randint(10, (32,), generator=generator)
        yield from [batch] * WARM_UP
        started = time.perf_counter()
        yield from [batch] * STEPS
        self.step_seconds = (time.perf_counter() - started) / STEPS


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def joined(models, batches, optimizer):
    """The fastest loop: one backward pass and one optimizer for all."""
    optimizer = optimizer(models.parameters())
    for batch in batches:
        optimizer.zero_grad()
        torch.stack([loss(model, batch) for model in models]).mean().backward()
        optimizer.step()
    return models


def separate(models, batches, optimizer):
    """Each model with an optimizer and a backward pass of its own."""
    optimizers = [optimizer(model.parameters()) for model in models]
    for batch in batches:
        for model, own in zip(models, optimizers, strict=True):
            own.zero_grad()
            (loss(model, batch) / len(models)).backward()
            own.step()
    return models


def module_list(models, batches, optimizer):
    workload = sw.Workload(model=models, batches=batches, loss=partial(sw.mean_loss, loss), optimizer=optimizer)
    with tempfile.TemporaryDirectory() as folder:
        sw.Trainer(workload, sw.Settings(device="cpu"), out=folder).fit(quiet=True)
    return models


def ensemble(models, batches, optimizer):
    return nn.ModuleList(module_list(sw.Ensemble(models), batches, optimizer).unstack())


def turn(way, count, optimizer):
    torch.manual_seed(0)
    models = nn.ModuleList(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in range(count))
    trained = way(models, batches := Timed(), optimizer)
    return batches.step_seconds, nn.utils.parameters_to_vector(trained.parameters()).detach()


def main(turns=11):
    torch.set_num_threads(1)
    for count, target in TARGETS.items():
        for name, optimizer in OPTIMIZERS.items():
            results = {separate: [], joined: [], ensemble: [], module_list: []}
            for _ in range(turns):
                for way in random.sample(list(results), len(results)):
                    results[way].append(turn(way, count, optimizer))
            print(f"{count} models, {name}; the target is {target}x")
            for way, timed in results.items():
                gains = [
                    median(plain / seconds for (plain, _), (seconds, _) in zip(results[loop], timed, strict=True))
                    for loop in (separate, joined)
                ]
                apart = (timed[0][1] - results[joined][0][1]).abs().max()
                print(
                    f"  {way.__name__:12} {median(seconds for seconds, _ in timed) * 1e3:6.2f} ms, "
                    f"{gains[0]:4.1f}x separate, {gains[1]:4.1f}x joined, weights within {apart:.0e}"
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
