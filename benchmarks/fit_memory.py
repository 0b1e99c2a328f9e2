"""Resident memory and Python objects of a Trainer from 10,000 to 100,000 steps, with validation and checkpoints.

python benchmarks/fit_memory.py
"""

import gc
import sys
import tempfile

import psutil
import torch
from torch import nn

import stepwatch as sw


class Readings(sw.Hook):
    def __init__(self):
        self.resident = []

    def after_update(self, state):
        if state.step % 10_000 == 0:
            gc.collect()
            self.resident.append(psutil.Process().memory_info().rss / 2**20)
            print(f"step {state.step:7,}: {self.resident[-1]:.2f} MiB, {sys.getallocatedblocks():,} Python blocks")


def main():
    torch.set_num_threads(1)
    batches = [(torch.randn(32, 64), torch.randint(10, (32,)), [f"{n}.png"] * 32) for n in range(100)]
    workload = sw.Workload(
        model=nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)),
        batches=batches,
        validation=batches[:2],
        loss=sw.ClassificationLoss(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-3),
        hooks=[readings := Readings()],
    )
    with tempfile.TemporaryDirectory() as folder:
        sw.Trainer(workload, out=folder).fit(steps=100_000, quiet=True)
    print(f"From 10,000 to 100,000 steps: {readings.resident[-1] - readings.resident[0]:+.2f} MiB")


if __name__ == "__main__":
    main()
