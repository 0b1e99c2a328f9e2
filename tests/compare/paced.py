"""Workloads whose speed is set by sleeping, so that a busy machine cannot change which is faster."""

import itertools
import os
import threading
import time
from pathlib import Path

import torch
from torch import nn

import stepwatch as sw


def make(batch_size=4, forward=0.004, update=0.0, every_tenth=0.0, megabytes=0, fails=False, heartbeat=None):
    steps, model = itertools.count(), nn.Linear(4, 2)
    model.ballast = b"x" * (megabytes << 20)

    def beat():
        while True:
            with Path(heartbeat).open("a") as log:
                print(os.getpid(), file=log)
            time.sleep(0.002)

    if heartbeat:
        threading.Thread(target=beat, daemon=True).start()

    def loss(model, batch):
        if fails:
            raise ValueError("<b>planted</b> ``` @someone")
        time.sleep(forward + every_tenth * (next(steps) % 10 == 9))
        return model(batch).square().mean()

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, 1e-3)
        made.register_step_post_hook(lambda *_: update and time.sleep(update))
        return made

    return sw.Workload(model=model, batches=[torch.randn(batch_size, 4)], loss=loss, optimizer=optimizer)


def slow(batch_size=4):
    return make(batch_size, forward=0.02)


class Reads:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(4)


def loading():
    workload = make(forward=0)
    workload.batches = torch.utils.data.DataLoader(Reads(), 2)
    return workload
