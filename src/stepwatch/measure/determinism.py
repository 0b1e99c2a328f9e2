"""Changing steps for a check: without dropout, where one seed draws different masks, or with nudged weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn import functional as F

from stepwatch.measure.environment import dynamo_seconds

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_DROPOUT_P = 4  # Its place among the arguments of scaled_dot_product_attention
_rates_of_layers: list[float] = []
_rates_of_calls: list[float] = []


def remove_dropout() -> None:
    """Turn dropout off for the rest of this process, and make other draws independent of layout, type and compiler."""
    for name in _DROPOUTS:
        setattr(F, name, _no_dropout)
    attend = F.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        _note_rate(args[_DROPOUT_P] if len(args) > _DROPOUT_P else kwargs.get("dropout_p", 0.0))
        if len(args) > _DROPOUT_P:
            return attend(*args[:_DROPOUT_P], 0.0, *args[_DROPOUT_P + 1 :], **kwargs)  # type: ignore[call-arg]
        return attend(*args, **{**kwargs, "dropout_p": 0.0})

    F.scaled_dot_product_attention = without_dropout
    torch.randn_like, torch.rand_like = _in_plain_order(torch.randn), _in_plain_order(torch.rand)
    torch._inductor.config.fallback_random = True


def remove_dropout_from(model: nn.Module) -> None:
    """Turn dropout off in the layers that do not go through the functions above."""
    for module in model.modules():
        name = "dropout" if isinstance(module, nn.RNNBase) else "drop_prob"
        name = "p" if type(module).__name__ == "StochasticDepth" else name
        if isinstance(rate := vars(module).get(name), float):
            _rates_of_layers.append(rate)
            setattr(module, name, 0.0)


def take_removed_rates() -> list[float] | None:
    """The rates left out: of layers, and of the calls since this was last asked. None where a compiler hides some."""
    rates = [*_rates_of_layers, *_rates_of_calls]
    _rates_of_calls.clear()
    return None if dynamo_seconds() else rates


def _no_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    _note_rate(p if training else 0.0)
    return input


def _note_rate(rate: float) -> None:
    if not torch.compiler.is_compiling() and rate:  # A list that grows would have the model compiled again.
        _rates_of_calls.append(float(rate))


def nudge(model: nn.Module, share: float) -> None:
    """Move every weight by up to this share of itself, leaving the global random state alone."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            noise = torch.rand(parameter.shape, generator=generator, device="cpu") * 2 - 1
            parameter.data.mul_((1 + share * noise).to(parameter.device))


def _in_plain_order(draw: Callable[..., Tensor]) -> Any:
    def like(
        input: Tensor, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **kwargs: Any
    ) -> Tensor:
        wide = torch.promote_types(dtype or input.dtype, torch.float32)
        return draw(input.shape, dtype=wide, device=device or input.device, **kwargs).to(dtype or input.dtype)

    return like
