"""Real loops whose loader workers restart or grow, or whose own variables do."""

import sys
import time
import weakref

import numpy as np
import torch
import torch._dynamo
from forking import case, run_cases
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

import stepwatch
from stepwatch.analysis.diagnosis import growth, loader_workers
from stepwatch.measure import retention

MIB = 2**20
loader_workers.MIN_GROWTH_BYTES = loader_workers.MIN_GROWTH_BYTES_OF_A_WORKER = growth.MIN_GROWTH_BYTES = 16 * MIB
retention.FIRST_GROWTH_BYTES = 2 * MIB


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def train(batches, model=None, after=lambda loss: None):
    model = model or nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for x in batches:
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        after(loss)


def slow_start(worker):
    time.sleep(0.2)


def short_loader(**options):
    return DataLoader(torch.ones(16, 3), 2, num_workers=1, worker_init_fn=slow_start, **options)


MADE_AT = here(-3)


def epochs(make):
    return (x for _ in range(5) for x in make())


@case
def workers_for_each_epoch():
    loader = short_loader()
    train(epochs(lambda: loader))
    return MADE_AT


@case
def loader_for_each_epoch():
    train(epochs(lambda: short_loader(persistent_workers=True)))
    return MADE_AT


@case
def workers_for_each_step():
    loader = short_loader()
    train(next(iter(loader)) for _ in range(6))
    return here(-1)


@case
def kept_workers():
    loader = short_loader(persistent_workers=True)
    train(epochs(lambda: loader))


@case(watched=False)
def workers_for_each_epoch_of_a_trainer():
    workload = stepwatch.Workload(
        model=nn.Linear(3, 3), batches=short_loader(), loss=lambda model, x: model(x).sum(), optimizer=torch.optim.SGD
    )
    return stepwatch.Trainer(workload, out="fit").fit(epochs=5)


class Captions(Dataset):
    def __init__(self, kind):
        self.rows = [str(number).zfill(400) for number in range(160_000)]
        self.kind, self.cache = kind, []
        if kind == "array":
            self.rows = np.array(self.rows, dtype=bytes)

    def __len__(self):
        return 80

    def __getitem__(self, index):
        time.sleep(0.06)  # Readings take a twentieth of a core at most, and the finding needs several.
        if self.kind == "cache":
            self.cache.append(bytes([index + 1]) * MIB)
        else:
            sum(map(len, self.rows[index * 2000 : index * 2000 + 2000]))
        return torch.ones(3)


@case
def copy_on_read():
    train(DataLoader(Subset(Captions("list"), range(80)), num_workers=1))
    return f"{__file__}:{Captions.__init__.__code__.co_firstlineno + 1}"


@case
def cache_in_workers():
    train(DataLoader(Captions("cache"), num_workers=1))
    return f"{__file__}:{Captions.__getitem__.__code__.co_firstlineno}"


@case
def rows_in_an_array():
    train(DataLoader(Captions("array"), num_workers=1))


def paced(steps=80):
    return (time.sleep(0.02) or torch.ones(4, 3) for _ in range(steps))


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + (x.sum() * torch.ones(MIB // 4)).mean()
        self.line = here(-1)
        return x


@case
def buffer_inside_the_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(Averaging()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for x in paced():
        model(x).sum().backward()
        optimizer.step()
    return model[1][0].line


@case
def running_sum_of_graphs():
    model, total, history, largest = nn.Linear(3, 3), 0, [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for x in paced():
        assert not any(each() is not None for each in largest[:-1]), "The search kept a local variable alive."
        scratch = torch.ones(1)
        largest.append(weakref.ref(scratch))
        loss = (model(x).sum() * torch.ones(MIB // 4)).mean()
        loss.backward(retain_graph=True)
        optimizer.step()
        history.append(loss.item())
        total += loss
    return here(-1)


class Hoarder(nn.Linear):
    def forward(self, x):
        self.seen["features"].append(torch.ones(MIB // 4))
        return super().forward(x)


@case
def list_inside_the_model():
    model = Hoarder(3, 3)
    model.seen = {"features": []}
    train(paced(), model)
    return f"{__file__}:{Hoarder.forward.__code__.co_firstlineno + 1}"


run_cases()
