"""Miniatures of research code on the public API alone: a hypernetwork and an adversary."""

import torch
from engine import toys
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

import stepwatch as sw


def _net(width, norm):
    layers = nn.Linear(4, width), nn.BatchNorm1d(width, track_running_stats=False) if norm else nn.Identity()
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 3))


NETS = [_net(5, False), _net(8, True), _net(5, False), _net(6, False)]


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices, self.vectors, self.norms = nn.Linear(1, 64), nn.Linear(1, 8), nn.Linear(1, 8)

    def forward(self, net):
        size, predicted = torch.tensor([net[0].out_features / 8]), {}
        for name, parameter in net.named_parameters():
            if parameter.ndim == 2:
                predicted[name] = self.matrices(size).view(8, 8)[: len(parameter), : parameter.shape[1]]
            else:
                predicted[name] = (self.norms if name.startswith("1.") else self.vectors)(size)[: len(parameter)]
        return predicted


def hypernetwork():
    """Each batch names its meta-batch, so that all ranks agree on it."""
    torch.manual_seed(0)
    chosen = [[0, 1, 2], [3, 0, 2], [1, 3], [0, 1, 2, 3]]
    data = [{"x": x, "y": y, "nets": nets} for (x, y), nets in zip(toys.batches(6, 6, 6, 6), chosen, strict=True)]

    def loss(predictor, batch):
        return sw.mean_loss(
            sw.ClassificationLoss(),
            [NETS[number] for number in batch["nets"]],
            (batch["x"], batch["y"]),
            weights=lambda nets: [predictor(net) for net in nets],
            over_ranks=True,
        )

    return sw.Workload(
        model=Predictor(),
        batches=data,
        validation=data[:3],
        loss=loss,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        sharding="same",
        steps=7,
        best="max:top1",
    )


class Adversary(nn.Module, sw.Hook):
    """Learns from the start, and is played against from the second epoch."""

    def __init__(self):
        super().__init__()
        self.judge, self.progress = nn.Linear(3, 1), 0.0

    def on_batch_start(self, state, batches):
        self.progress = state.progress

    def forward(self, model, batch, prediction, target):
        seen = prediction.detach().requires_grad_()
        verdict = self.judge(seen)[:, 0]
        terms = {"judging": F.binary_cross_entropy_with_logits(verdict, (target == 0).float())}
        if self.training:
            terms["penalty"] = torch.autograd.grad(verdict.sum(), seen, create_graph=True)[0].square().mean()
        if self.progress >= 1:
            frozen = {name: parameter.detach() for name, parameter in self.judge.named_parameters()}
            terms["fooling"] = functional_call(self.judge, frozen, prediction).square().mean()
        return {"loss": sum(terms.values()), **terms}


class Picture(sw.Hook):
    def on_evaluation_end(self, state):
        if state.rank == 0:
            torch.save(state.model(torch.ones(2, 4)).detach(), state.folder / f"picture-{state.step}.pt")


def adversarial():
    model, adversary = toys.mlp(), Adversary()
    data = toys.batches(*[4] * 5)
    return sw.Workload(
        model=model,
        batches=data,
        validation=data[:2],
        loss=sw.ClassificationLoss(),
        extra_terms={"adversary": adversary},
        param_groups=lambda model: [{"params": model.parameters()}, {"params": adversary.parameters(), "lr": 0.3}],
        optimizer=lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9),
        hooks=[adversary, Picture()],
        epochs=2,
    )
