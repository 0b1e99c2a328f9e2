"""Workloads as a user would write them, for the command to find."""

import math
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw


def make(batch_size=4, trouble=None, sharding="auto"):
    torch.manual_seed(0)
    model, data = nn.Linear(4, 3), TensorDataset(torch.randn(20, 4), torch.randint(3, (20,)))
    calls = []

    def loss(model, batch):
        calls.append(None)
        value = F.cross_entropy(model(batch[0]), batch[1])
        if len(calls) == 3 and trouble and os.environ.get("RANK", "1") == "1":
            return value + TROUBLES[trouble]()
        return value

    return sw.Workload(
        model=model,
        batches=DataLoader(data, batch_size, shuffle=True, num_workers=int(trouble == "pause")),
        validation=DataLoader(data, 8),
        loss=loss,
        optimizer=lambda params: torch.optim.AdamW(params, lr=0.1),
        sharding=sharding,
    )


def pause():
    Path("paused").touch()
    while not Path("go").exists():
        time.sleep(0.01)
    return 0


TROUBLES = {
    "nan": lambda: math.nan,
    "error": lambda: {}["[bold]key"],
    "death": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "pause": pause,
}
