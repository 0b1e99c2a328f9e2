"""Workloads as a user would write them, sound and broken. Tests name them as `users_work.py:function`."""

import ctypes
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import stepwatch as sw


def linear(loss=None, batch_size=4, **fields):
    fields.setdefault("batches", [torch.randn(batch_size, 4)])
    return sw.Workload(
        model=nn.Linear(4, 2),
        loss=loss or (lambda model, batch: model(batch).square().mean()),
        optimizer=lambda params: torch.optim.SGD(params, 1e-3),
        **fields,
    )


def plain(batch_size=4):
    print("printed by the user's code")
    return linear(batch_size=batch_size)


def fixed():
    return linear(batch_size=5)


class Sentences(torch.utils.data.Dataset):
    """Lengths 2 and 8 in turn, padded to 8."""

    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(self.delay)
        mask = (torch.arange(8) < (8 if index % 2 else 2)).long()
        return {"input_ids": torch.randint(50, (8,)), "attention_mask": mask, "label": index % 3, "name": f"s{index}"}


def text(batch_size=4, width=16, delay=0.0, workers=0):
    def loss(model, batch):
        return {"loss": F.cross_entropy(model(batch.pop("input_ids")), batch["label"])}

    return sw.Workload(
        model=nn.Sequential(nn.Embedding(50, width), nn.Flatten(), nn.Linear(8 * width, 3)),
        batches=DataLoader(Sentences(delay), batch_size, num_workers=workers),
        loss=loss,
        optimizer=lambda params: torch.optim.AdamW(params),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=3),
    )


def bare():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.LazyLinear(5))


def uneven():
    return linear(batches=[torch.randn(size, 4) for size in (3, 5, 2)])


def ambiguous(counted=False):
    batches = [(torch.randn(6, 4), torch.randn(9, 7))]
    return linear(lambda model, batch: model(batch[0]).sum(), batches=batches, count=(lambda b: 6) if counted else None)


def mismatched(batch_size=4):
    return linear(lambda model, batch: model(batch[:, :3]).sum(), batch_size)


def crashing():
    return linear(lambda model, batch: ctypes.string_at(0))


def exiting():
    os._exit(3)


def hanging():
    Path("pid").write_text(str(os.getpid()))
    return linear(lambda model, batch: time.sleep(600))


def limited(batch_size=16, how="raise", inference=6, train=3):
    """Out of memory above one size in inference, and above another in training."""

    def loss(model, batch):
        if len(batch) > (train if torch.is_grad_enabled() else inference):
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            torch.empty(2**60, dtype=torch.uint8)
        return model(batch).sum()

    return linear(loss, batch_size)


def hungry(batch_size=3):
    """Two samples take 1 GiB, and would hold it for good."""

    def loss(model, batch):
        if len(batch) > 1:
            held = torch.ones(2**28)
            time.sleep(600 * held[0].item())
        return model(batch).sum()

    return linear(loss, batch_size)


def fails_on_second_rank():
    def loss(model, batch):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
            raise ValueError("bad shard")
        return model(batch).sum()

    return linear(loss)


def waits_for_permission():
    if not Path("permission").exists():
        return hanging()
    return linear()


def giant():
    return nn.Linear(2**20, 2**20, bias=False)


SHARED = nn.Linear(4, 2)


def reads_values():
    def loss(model, batch):
        output = model(batch)
        return output.sum() if output.abs().max().item() > 0 else output.mean()

    return sw.Workload(model=SHARED, batches=[torch.randn(3, 4)], loss=loss, optimizer=torch.optim.SGD)
