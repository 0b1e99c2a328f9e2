"""Small workloads, and processes to run them in."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

import cloudpickle
import torch
from torch import nn
from torch.nn import functional as F

from stepwatch import Settings, Workload
from stepwatch.engine.distributed.ranks import join_ranks
from stepwatch.engine.step import Step
from stepwatch.measure.device import Device

PATIENCE = 120


def mlp(seed=0, *, dropout=0.0, norm=False):
    torch.manual_seed(seed)
    hidden = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh())
    return nn.Sequential(hidden, nn.Dropout(dropout), nn.Linear(8, 3))


def batches(*sizes, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(n, 4, generator=generator), torch.randint(3, (n,), generator=generator)) for n in sizes]


def joined(parts):
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1.0)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


def workload(**fields):
    if "model" not in fields:
        fields["model"] = mlp()
    return Workload(**{"batches": batches(*[4] * 5), "loss": cross_entropy, "optimizer": sgd, **fields})


def step_for(work, **settings):
    return Step(work, Settings(device="cpu", **settings), Device())


def by_hand(model, data, optimizer=sgd, loss=cross_entropy):
    optimizer = optimizer(model.parameters())
    for batch in data:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return weights(model)


def weights(model):
    """Every rank must call this for a sharded model."""
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole])


class Point(nn.Module):
    """Four weights at zero, whose gradient is the batch."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def call(model, batch):
    return model(batch)


class Job:
    """`function(rank)` in fresh processes, which are real gloo ranks when there are several."""

    def __init__(self, function, size=1):
        if "forkserver" in multiprocessing.get_all_start_methods():
            context = multiprocessing.get_context("forkserver")
            slow = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "rich.live", __name__]
            ours = ["stepwatch.engine.training.trainer", "stepwatch.analysis.training", "engine.frozen_heap"]
            context.set_forkserver_preload([*slow, *ours])
        else:
            context = multiprocessing.get_context("spawn")
        module = sys.modules[function.__module__]
        cloudpickle.register_pickle_by_value(module)
        task = cloudpickle.dumps(function)
        cloudpickle.unregister_pickle_by_value(module)
        self._folder = tempfile.TemporaryDirectory()
        self.processes = [
            context.Process(target=_serve, args=(task, rank, size, self._folder.name)) for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def results(self):
        """What each returned or raised; None for one that was killed."""
        try:
            for process in self.processes:
                process.join(PATIENCE)
                assert process.exitcode is not None, "a process hangs"
            paths = [Path(self._folder.name, f"result-{rank}") for rank in range(len(self.processes))]
            return [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
        finally:
            for process in self.processes:
                process.kill()
            self._folder.cleanup()


def on_ranks(function, size=2):
    results = Job(function, size).results()
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _serve(task, rank, size, folder):
    torch.set_num_threads(1)
    if sys.platform == "linux":  # Or each loader worker would import torch again, for a server of its own.
        multiprocessing.set_start_method("fork", force=True)
    os.chdir(folder)
    try:
        join_ranks(Settings(device="cpu"), Path(folder, "rendezvous").as_uri(), rank, size)
        result = cloudpickle.loads(task)(rank)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        result = error
    Path(folder, f"result-{rank}").write_bytes(cloudpickle.dumps(result))
