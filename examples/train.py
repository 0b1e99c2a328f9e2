"""A plain script that knows nothing of Stepwatch. It waits for its data, and for a report every 20 steps.

stepwatch watch examples/train.py
stepwatch tune --save tuned.toml examples/train.py
stepwatch watch --settings tuned.toml examples/train.py
"""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class SlowDisk(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(index)), index % 10


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--report-seconds", type=float, default=0.3)
    options = parser.parse_args()

    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (images, labels) in enumerate(DataLoader(SlowDisk(16 * options.steps), 16, shuffle=True), 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
            time.sleep(options.report_seconds)


if __name__ == "__main__":
    main()
