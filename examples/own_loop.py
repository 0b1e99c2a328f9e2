"""A Meter and a FLOP count in a loop of one's own.

python examples/own_loop.py
"""

import torch
from torch import nn

import stepwatch as sw

model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(64, 256), torch.randint(10, (64,))
print(sw.count_flops(model, batch[0], backward=True).table())

meter = sw.Meter(warmup=5)
for _ in range(200):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    meter.step(batch)
print(meter.summary())
