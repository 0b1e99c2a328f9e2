"""What happens to gradients between backward and the update: unscaling and clipping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class LossScaler(torch.amp.GradScaler):
    """torch's scaler, which also serves float16 weights, and tells of an overflow before the update."""

    def unscale_finds_overflow(self, optimizer: Optimizer) -> bool:
        """Waits for the device, as torch's scaler does for any optimizer that is not fused."""
        self.unscale_(optimizer)
        return any(found.item() for found in self._found_inf_per_device(optimizer).values())

    def _unscale_grads_(self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, True)


def clip_gradients(parameters: Sequence[Tensor], limit: float, mode: str) -> Tensor | None:
    """Returns the norm before clipping, in the mode that computes it anyway."""
    if mode == "norm":
        return nn.utils.clip_grad_norm_(parameters, limit)
    if mode == "value":
        nn.utils.clip_grad_value_(parameters, limit)
    else:
        _clip_adaptively(parameters, limit)
    return None


@torch.no_grad()
def _clip_adaptively(parameters: Sequence[Tensor], ratio: float) -> None:
    """Brock et al., 2021: no output unit's gradient may be longer than `ratio` times its weights."""
    for parameter in parameters:
        if parameter.grad is not None:
            # The floor lets weights that start at zero move at all.
            allowed = _unit_norms(parameter).clamp(min=1e-3) * ratio
            parameter.grad.mul_((allowed / _unit_norms(parameter.grad).clamp(min=1e-6)).clamp(max=1))


def _unit_norms(tensor: Tensor) -> Tensor:
    within_a_unit = tuple(range(1, tensor.ndim)) or None
    return torch.linalg.vector_norm(tensor, dim=within_a_unit, keepdim=True)
