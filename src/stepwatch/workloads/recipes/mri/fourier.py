"""Between k-space and images. Both have their centre in the middle of the last two axes."""

import torch
from torch import Tensor

_PLANE = (-2, -1)


def to_kspace(images: Tensor) -> Tensor:
    return torch.fft.fftshift(torch.fft.fft2(torch.fft.ifftshift(images, _PLANE), norm="ortho"), _PLANE)


def to_images(kspace: Tensor) -> Tensor:
    return torch.fft.fftshift(torch.fft.ifft2(torch.fft.ifftshift(kspace, _PLANE), norm="ortho"), _PLANE)


def combine_coils(images: Tensor) -> Tensor:
    """The root of the summed squares: complex (..., coils, H, W) becomes real (..., H, W)."""
    return torch.linalg.vector_norm(torch.view_as_real(images), dim=(-4, -1))


def crop(images: Tensor, height: int, width: int) -> Tensor:
    top, left = (images.shape[-2] - height) // 2, (images.shape[-1] - width) // 2
    return images[..., top : top + height, left : left + width]


def magnitude(kspace: Tensor, height: int, width: int) -> Tensor:
    """The image that this k-space holds. Of masked k-space, that is the zero-filled reconstruction."""
    return combine_coils(crop(to_images(kspace), height, width))
