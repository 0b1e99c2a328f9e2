"""What happens to gradients between backward and the update: unscaling, checking and clipping."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

STACKED = "_stepwatch_stacked"
"""Set on a parameter whose first axis runs over models."""


class LossScaler:
    """Dynamic loss scaling by the rule of torch's GradScaler.

    Its state is on the host, and it is told of an overflow, so ranks that each hold a shard can agree on one.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        self.scale = 2.0**16
        self._clean_steps = 0

    @torch.no_grad()
    def unscale_finds_overflow(self, parameters: Iterable[Tensor]) -> bool:
        """Waits for the device, as torch's scaler does for any optimizer that is not fused."""
        found = []
        for alike in _grouped(gradients_of(parameters)):
            found.append(torch.zeros((), dtype=torch.float32, device=alike[0].device))
            torch._amp_foreach_non_finite_check_and_unscale_(alike, found[-1], found[-1] + 1 / self.scale)
        return any(flag.item() for flag in found)

    def update(self, overflowed: bool) -> None:
        self._clean_steps = 0 if overflowed else self._clean_steps + 1
        if overflowed:
            self.scale = max(self.scale / 2, 2.0**-126)
        elif self._clean_steps == self.GROWTH_INTERVAL:
            self.scale, self._clean_steps = min(self.scale * 2, 2.0**127), 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._clean_steps = state["scale"], state["clean_steps"]


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and without it there are no shards.
    return module is not None and isinstance(value, module.DTensor)


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


@torch.no_grad()
def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Of this rank's part of them. Waits for the device."""
    for alike in _grouped(tensors):
        # Norms take one kernel for all the tensors, but can overflow where the values do not.
        suspect = not torch.stack(torch._foreach_norm(alike)).isfinite().all()
        if suspect and not all(tensor.isfinite().all() for tensor in alike):
            return False
    return True


def _grouped(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """The real numbers that this rank holds, as views, by device and type."""
    groups = defaultdict(list)
    for tensor in tensors:
        if is_sharded(tensor):
            tensor = tensor.to_local()  # type: ignore[attr-defined]
        if tensor.is_sparse:
            tensor = tensor._values()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.layout == torch.strided:
            groups[tensor.device, tensor.dtype].append(tensor)
    return groups.values()


def clip_gradients(parameters: Sequence[Tensor], limit: float, mode: str) -> Tensor | None:
    """Returns the norm before clipping, in the mode that computes it anyway."""
    if mode == "norm":
        norm = nn.utils.clip_grad_norm_(parameters, limit)
        return norm.full_tensor() if is_sharded(norm) else norm  # type: ignore[attr-defined]
    if mode == "value":
        with torch.no_grad():
            for alike in _grouped(gradients_of(parameters)):
                torch._foreach_clamp_min_(alike, -limit)
                torch._foreach_clamp_max_(alike, limit)
    else:
        _clip_adaptively(parameters, limit)
    return None


@torch.no_grad()
def _clip_adaptively(parameters: Sequence[Tensor], ratio: float) -> None:
    """Brock et al., 2021: no output unit's gradient may be longer than `ratio` times its weights."""
    for parameter in parameters:
        if parameter.grad is not None:
            first = int(hasattr(parameter, STACKED))
            # The floor lets weights that start at zero move at all.
            allowed = _unit_norms(parameter, first).clamp(min=1e-3) * ratio
            parameter.grad.mul_((allowed / _unit_norms(parameter.grad, first).clamp(min=1e-6)).clamp(max=1))


def _unit_norms(tensor: Tensor, first_axis: int) -> Tensor:
    within_a_unit = tuple(range(first_axis + 1, tensor.ndim)) or tuple(range(first_axis, tensor.ndim))
    return torch.linalg.vector_norm(tensor, dim=within_a_unit, keepdim=True) if within_a_unit else tensor.abs()
