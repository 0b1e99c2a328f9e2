"""What the tests of Trainer share."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from engine import toys
from torch.utils.data import DataLoader, Dataset

from stepwatch import Hook, Settings, Trainer


def trainer_for(work, *hooks, out=None, **settings):
    return Trainer(work, Settings(device="cpu", **settings), hooks=hooks, out=out)


def fit(work, *hooks, out=None, settings=None, **options):
    trainer = trainer_for(work, *hooks, out=out, **(settings or {}))
    return trainer, trainer.fit(**{"quiet": True, **options})


def metrics(folder, kind):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["type"] == kind]


def checkpoint(folder, name="last"):
    return torch.load(Path(folder, "checkpoints", f"{name}.pt"), weights_only=True)


def given_losses(values, **fields):
    """A workload whose steps have these losses."""
    data = [torch.tensor([float(value)]) for value in values]
    return toys.workload(model=toys.Point(), batches=data, loss=lambda model, x: model(0) + x.sum(), **fields)


class At(Hook):
    """Does something after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_update(self, state):
        if state.step == self.step:
            self.action(state)


class Trace(Hook):
    """All that a resumed run must repeat, by step."""

    def __init__(self):
        self.steps = {}

    def on_batch_start(self, state, batches):
        self.ids = [int(number) for batch in batches for number in batch[2]]

    def after_update(self, state):
        rate = state.optimizer.param_groups[0]["lr"]
        self.steps[state.step] = (self.ids, state.progress, state.losses, state.averages, state.loss_scale, rate)


class Noisy(Dataset):
    """Numbered samples, augmented from all three global generators."""

    def __init__(self, size=20):
        [(self.inputs, self.labels)] = toys.batches(size)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand()
        return self.inputs[index] + 0.1 * noise, self.labels[index], index


def shuffled(seed=0, size=20, loader=None, **fields):
    """Shuffling, augmentation, dropout, batch norm, AdamW and a schedule: 5 batches an epoch."""
    model = toys.mlp(seed, dropout=0.3, norm=True)
    random.seed(seed)
    np.random.seed(seed)
    defaults = {
        "model": model,
        "batches": DataLoader(Noisy(size), 4, shuffle=True, **(loader or {})),
        "validation": DataLoader(Noisy(8), 4),
        "optimizer": toys.adamw,
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
    }
    return toys.workload(**defaults | fields)


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def final_weights(folder):
    return torch.load(Path(folder, "weights.pt"), weights_only=True)
