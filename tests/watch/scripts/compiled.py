"""Compiled training in several styles. Prints the compiler's counts and the weights, which watching must not change."""

import hashlib
import json
import warnings

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.layer, self.drop, self.breaks = nn.Linear(4, 4), nn.Dropout(0.1), breaks

    def forward(self, x):
        x = self.layer(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.drop(x)


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.first, self.second = Block(breaks), Block(breaks)

    def forward(self, x):
        return self.second(self.first(x))


def compile_(target, **options):
    return torch.compile(target, backend="eager", **options)


def in_place(model):
    model.compile(backend="eager")
    return model


def update(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def with_compiled_optimizer(model, optimizer, x):
    model(x).square().mean().backward()
    compile_(optimizer.step)()


STYLES = {
    "eager": (Net, update),
    "fullgraph": (lambda: compile_(Net(), fullgraph=True), update),
    "breaks": (lambda: compile_(Net(breaks=True)), update),
    "sequential": (lambda: compile_(nn.Sequential(Block(True), nn.ReLU(), Block(False))), update),
    "in_place": (lambda: in_place(Net(breaks=True)), update),
    "regions": (lambda: nn.Sequential(compile_(Block(False)), compile_(Block(False))), update),
    "hooked": (lambda: compile_(hooked(Net()), fullgraph=True), update),
    "whole_step": (lambda: Net(breaks=True), compile_(update)),
    "optimizer": (Net, with_compiled_optimizer),
}


def hooked(model):
    model.first.register_forward_hook(lambda module, inputs, output: output + 1)
    return model


results = {}
for name, (build, step) in STYLES.items():
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for (x,) in DataLoader(TensorDataset(torch.randn(16, 4)), 4, shuffle=True):
            step(model, optimizer, x)
    results[name] = {
        "weights": hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest(),
        "frames": dict(counters["frames"]),
        "stats": dict(counters["stats"]),
        "breaks": sum(counters["graph_break"].values()),
        "warnings": len(caught),
    }
model = Net()
results["traced"] = [node.op for node in torch.fx.symbolic_trace(model).graph.nodes]
print(json.dumps(results))
