"""Generated CNNs, to learn on and to be tested on."""

import random
from typing import NamedTuple

import torch
from torch import Tensor, nn

_WIDTHS, _DEPTHS = (8, 16, 24, 32), range(2, 6)
_HELD_OUT = {"unseen": (30, _WIDTHS, _DEPTHS), "wider": (10, (48, 64), _DEPTHS), "deeper": (10, _WIDTHS, range(6, 9))}
_MOST_POOLS = 2


class Stage(NamedTuple):
    width: int
    kernel: int
    join: str | None
    """How the stage's input joins its output: sum, concat or not at all."""
    pool: str | None
    bias: bool
    auxiliary: bool
    """Whether an auxiliary head reads its output."""


Architecture = tuple[Stage, ...]


def draw_architectures(count: int) -> dict[str, list[Architecture]]:
    """`train`, and the held-out `unseen`, `wider` and `deeper`. They are the same in every run.

    No two are alike. Auxiliary heads, and biases that batch norm cancels, do not count as a difference.
    """
    rng, taken = random.Random(0), set[Architecture]()
    sets: dict[str, list[Architecture]] = {}
    for name, (wanted, widths, depths) in (_HELD_OUT | {"train": (count, _WIDTHS, _DEPTHS)}).items():
        sets[name] = []
        while len(sets[name]) < wanted:
            stages = _draw(rng, widths, rng.choice(depths))
            if (body := tuple(stage._replace(bias=False, auxiliary=False) for stage in stages)) not in taken:
                taken.add(body)
                sets[name].append(stages)
    return sets


def _draw(rng: random.Random, widths: tuple[int, ...], depth: int) -> Architecture:
    stages: list[Stage] = []
    auxiliary_at = depth // 2 if depth > 2 and rng.random() < 0.5 else None
    bias = rng.random() < 0.25  # Of no use before batch norm, but torch's default, so users' networks have it.
    for number in range(depth):
        join = rng.choice([None, None, "sum", "concat"]) if stages else None
        if join == "sum" and stages[-1].join == "concat":  # The widths would differ.
            join = None
        may_pool = number < depth - 1 and sum(stage.pool is not None for stage in stages) < _MOST_POOLS
        stages.append(
            Stage(
                width=stages[-1].width if join == "sum" else rng.choice(widths),
                kernel=rng.choice([1, 3, 3, 3]) if number > 1 else 3,
                join=join,
                pool=rng.choice([None, "max", "avg"]) if may_pool else None,
                bias=bias,
                auxiliary=number == auxiliary_at,
            )
        )
    return tuple(stages)


class Network(nn.Module):
    """Gives logits; in training, those of an auxiliary head too."""

    def __init__(self, architecture: Architecture, channels: int, classes: int, *, running_stats: bool = True) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        self.auxiliary = nn.ModuleDict()
        for number, stage in enumerate(architecture):
            self.blocks.append(_Block(stage, channels, running_stats))
            channels = stage.width + (channels if stage.join == "concat" else 0)
            if stage.auxiliary:
                self.auxiliary[str(number)] = nn.Linear(channels, classes)
        self.head = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        auxiliary = []
        for number, block in enumerate(self.blocks):
            x = block(x)
            if self.training and str(number) in self.auxiliary:
                auxiliary.append(self.auxiliary[str(number)](x.mean((2, 3))))
        logits = self.head(x.mean((2, 3)))
        return (logits, *auxiliary) if auxiliary else logits


class _Block(nn.Module):
    def __init__(self, stage: Stage, channels: int, running_stats: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, stage.width, stage.kernel, padding=stage.kernel // 2, bias=stage.bias)
        self.norm = nn.BatchNorm2d(stage.width, track_running_stats=running_stats)
        self.join = stage.join
        self.pool = {None: nn.Identity, "max": nn.MaxPool2d, "avg": nn.AvgPool2d}[stage.pool](2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x)).relu()
        if self.join is not None:
            y = x + y if self.join == "sum" else torch.cat([x, y], dim=1)
        return self.pool(y)
