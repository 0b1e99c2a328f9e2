"""A Workload: a small CNN that learns which half of an image is brighter.

stepwatch bench examples/work.py:make
stepwatch fit examples/work.py:make --epochs 2
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw


def images(count: int, seed: int) -> TensorDataset:
    pixels = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(count) % 2
    pixels[labels == 1, :, :16] += 0.05
    return TensorDataset(pixels, labels)


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def make(batch_size: int = 32, width: int = 16) -> sw.Workload:
    return sw.Workload(
        model=nn.Sequential(block(3, width), block(width, 2 * width), nn.Flatten(), nn.Linear(2 * width * 64, 2)),
        batches=DataLoader(images(2048, seed=0), batch_size, shuffle=True),
        validation=DataLoader(images(256, seed=1), batch_size),
        loss=sw.ClassificationLoss(),
        optimizer=lambda params: torch.optim.AdamW(params, lr=3e-4),
    )
