"""The orientation adversary (Defazio, Murrell and Recht, 2020).

Undersampling leaves streaks in one direction. A discriminator learns to tell that direction from an upright
reconstruction, and the reconstructor learns to leave it guessing.
"""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

import stepwatch as sw

from .networks import standardise
from .slices import Batch


class Discriminator(nn.Module):
    """One logit for each image. It has no batch norm, which would blur the gradient penalty and fail at batch 1."""

    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, channels, 5, stride=2, padding=2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(channels, channels, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(channels, 2 * channels, 3, padding=1),
            nn.LeakyReLU(0.2),
        )
        self.head = nn.Linear(2 * channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        # Three channels, as in the paper. DDP warns of the strides that a second derivative gives to an axis of 1,
        # which is also why the head is not called.
        images = images.to(self.head.weight.dtype).expand(-1, 3, -1, -1)
        upright, turned = (self.features(each).sum(dim=(2, 3)) for each in (images, images.mT))
        # What has no direction cancels. Streaks are faint beside the anatomy, and would be lost in it.
        contrast = (upright - turned) / images[0, 0].numel() ** 0.5
        return ((contrast * self.head.weight).sum(dim=1) + self.head.bias).float()


class OrientationAdversary(nn.Module):
    """An extra term. One backward pass serves both players, because each of its parts reaches only one of them."""

    def __init__(self, strength: float, penalty: float) -> None:
        super().__init__()
        self.discriminator = Discriminator()
        self.strength, self.penalty = strength, penalty
        self.warming_up = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # A compiled graph cannot be differentiated twice.
    def forward(self, model: nn.Module, batch: Batch, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        images, transposed = standardise(prediction.unsqueeze(1))[0], batch["transposed"]
        seen = images.detach().requires_grad_(self.penalty > 0)
        logits = self.discriminator(seen)
        terms = {
            "discriminator_loss": F.binary_cross_entropy_with_logits(logits, transposed.float()),
            "discriminator_accuracy": 100 * ((logits > 0) == transposed).float().mean(),
            "discriminator_bias": logits.detach().mean(),
        }
        loss = terms["discriminator_loss"]
        if self.penalty:
            (slope,) = torch.autograd.grad(logits.sum(), seen, create_graph=True)
            terms["gradient_penalty"] = slope.square().flatten(1).sum(dim=1).mean()
            loss = loss + self.penalty * terms["gradient_penalty"]
        if self.strength and not self.warming_up:
            frozen = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
            guess = functional_call(self.discriminator, frozen, (images,))
            terms["fooling_loss"] = F.binary_cross_entropy_with_logits(guess, torch.full_like(guess, 0.5))
            loss = loss + self.strength * terms["fooling_loss"]
        return {"loss": loss} | terms


class WarmUp(sw.Hook):
    """For the first `steps`, the discriminator learns unopposed."""

    def __init__(self, adversary: OrientationAdversary, steps: int) -> None:
        self.adversary, self.steps = adversary, steps

    def on_batch_start(self, state: sw.TrainingState, batches: list[Batch]) -> None:
        self.adversary.warming_up = state.step <= self.steps
