"""Two reconstructors. Each takes masked k-space of (batch, coils, H, W), and gives images of (batch, *size)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .fourier import combine_coils, magnitude, to_images, to_kspace
from .slices import Batch

_TINY = 1e-11


def reconstruct(model: nn.Module, batch: Batch) -> Tensor:
    """Upright images. The network always meets missing columns, so slices that miss rows are turned there and back."""
    inputs, (height, width) = [batch["kspace"], batch["mask"], batch["centre"]], batch["target"].shape[-2:]
    turned = batch.get("transposed")
    if turned is None:
        return model(*inputs, height, width)
    images = torch.empty(batch["target"].shape, device=turned.device)
    if not turned.all():  # Waits for an accelerator. The two halves differ in shape, unless k-space is square.
        images[~turned] = model(*(each[~turned] for each in inputs), height, width)
    if turned.any():
        images[turned] = model(*(each[turned].mT for each in inputs), width, height).mT
    return images


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, channels: int, pools: int) -> None:
        super().__init__()
        widths = [channels * 2**level for level in range(pools + 1)]
        self.down = nn.ModuleList(map(_block, [inputs, *widths[:-2]], widths[:-1]))
        self.bottom = _block(widths[-2], widths[-1])
        self.enlarge = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(2 * width, width, 2, stride=2, bias=False), *_activation(width))
            for width in reversed(widths[:-1])
        )
        self.up = nn.ModuleList(_block(2 * width, width) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(channels, outputs, 1)
        for parameter in self.head.parameters():  # It predicts a correction, and starts with none.
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        """float32 in and out, whatever the weights are: Fourier transforms have no narrower type."""
        x, skips = x.to(self.head.weight.dtype), []
        for block in self.down:
            skips.append(block(x))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x, skip = enlarge(x), skips.pop()
            if x.shape != skip.shape:
                x = F.pad(x, (0, skip.shape[-1] - x.shape[-1], 0, skip.shape[-2] - x.shape[-2]), mode="reflect")
            x = block(torch.cat([x, skip], dim=1))
        return self.head(x).float()


class ImageUNet(nn.Module):
    """Corrects the zero-filled image."""

    def __init__(self, channels: int, pools: int) -> None:
        super().__init__()
        self.unet = UNet(1, 1, channels, pools)

    def forward(self, kspace: Tensor, mask: Tensor, centre: Tensor, height: int, width: int) -> Tensor:
        image = magnitude(kspace, height, width).unsqueeze(1)
        standard, deviation = standardise(image)
        return (image + deviation * self.unet(standard.clamp(-6, 6))).squeeze(1)


class VariationalNetwork(nn.Module):
    """Cascades that each pull k-space towards what was measured, and correct the image that the coils agree on."""

    def __init__(self, channels: int, pools: int, cascades: int) -> None:
        super().__init__()
        self.coil_maps = _ComplexUNet(max(2, channels // 2), pools)
        self.cascades = nn.ModuleList(_ComplexUNet(channels, pools) for _ in range(cascades))
        self.pull = nn.Parameter(torch.ones(cascades))

    def forward(self, measured: Tensor, mask: Tensor, centre: Tensor, height: int, width: int) -> Tensor:
        blurred = to_images(measured * centre)
        maps = blurred + self.coil_maps(blurred.flatten(0, 1)).reshape(blurred.shape)
        maps = maps / (combine_coils(maps).unsqueeze(1) + _TINY)
        kspace = measured
        for pull, cascade in zip(self.pull.float(), self.cascades, strict=True):
            image = (maps.conj() * to_images(kspace)).sum(dim=1)
            kspace = kspace - pull * mask * (kspace - measured) - to_kspace(maps * cascade(image).unsqueeze(1))
        return magnitude(kspace, height, width)


class _ComplexUNet(nn.Module):
    def __init__(self, channels: int, pools: int) -> None:
        super().__init__()
        self.unet = UNet(2, 2, channels, pools)

    def forward(self, images: Tensor) -> Tensor:
        standard, deviation = standardise(torch.stack([images.real, images.imag], dim=1))
        return torch.complex(*(deviation * self.unet(standard)).unbind(1))


def standardise(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each plane at mean 0 and deviation 1, and the deviation that it had."""
    centred = images - images.mean(dim=(-2, -1), keepdim=True)
    deviation = (centred.square().mean(dim=(-2, -1), keepdim=True) + _TINY).sqrt()  # A blank plane has a gradient too.
    return centred / deviation, deviation


def _block(inputs: int, outputs: int) -> nn.Sequential:
    first, second = (nn.Conv2d(channels, outputs, 3, padding=1, bias=False) for channels in (inputs, outputs))
    return nn.Sequential(first, *_activation(outputs), second, *_activation(outputs))


def _activation(channels: int) -> list[nn.Module]:
    # A group for each channel is instance norm, through a kernel that also takes channels-last.
    return [nn.GroupNorm(channels, channels, affine=False), nn.LeakyReLU(0.2)]
