"""fastMRI's measures of an image's quality, and the loss that is made of them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .networks import reconstruct
from .slices import Batch

WINDOW = 7


def psnr(prediction: Tensor, target: Tensor) -> Tensor:
    return 10 * torch.log10(target.max() ** 2 / F.mse_loss(prediction, target))


def nmse(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).square().sum() / target.square().sum()


def ssim(prediction: Tensor, target: Tensor, maximum: float | Tensor) -> Tensor:
    """The mean over slices of (slices, H, W). `maximum` is the whole volume's."""
    moments = torch.stack([prediction, target, prediction**2 + target**2, prediction * target])
    rows = F.avg_pool2d(moments, (WINDOW, 1), stride=1)
    mean_p, mean_t, squares, product = F.avg_pool2d(rows, (1, WINDOW), stride=1)
    unbiased = WINDOW**2 / (WINDOW**2 - 1)
    means, crossed = mean_p**2 + mean_t**2, mean_p * mean_t
    variances, covariance = unbiased * (squares - means), unbiased * (product - crossed)
    c1, c2 = (0.01 * maximum) ** 2, (0.03 * maximum) ** 2
    return ((2 * crossed + c1) * (2 * covariance + c2) / ((means + c1) * (variances + c2))).mean()


@dataclass(frozen=True)
class ReconstructionLoss:
    """A weighted sum of `l1` and `ssim_loss`, on images whose volume has the maximum 1."""

    l1_weight: float
    ssim_weight: float

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        prediction, target = reconstruct(model, batch), batch["target"].float()
        terms = {"l1": F.l1_loss(prediction, target)}
        loss = self.l1_weight * terms["l1"]
        if self.ssim_weight:
            terms["ssim_loss"] = 1 - ssim(prediction, target, 1.0)
            loss = loss + self.ssim_weight * terms["ssim_loss"]
        return {"loss": loss} | terms, prediction, target
