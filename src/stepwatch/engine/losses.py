"""Reading what models and losses return."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stepwatch.measure.nests import tensors_in
from stepwatch.records.errors import UsageError


def main_output(output: Any) -> Tensor:
    """A model's prediction, out of a tensor, tuple, dict or transformers' output object."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        output = next((output[name] for name in ("logits", "out") if name in output), output)
    for tensor in tensors_in(output):
        return tensor
    raise UsageError(f"The model returned a {type(output).__name__} with no tensor in it.")


def loss_of(returned: Any) -> Tensor:
    """The tensor to differentiate, out of what a Workload's loss returned."""
    loss = returned[0] if isinstance(returned, tuple | list) and returned else returned
    if isinstance(loss, Mapping):
        if "loss" not in loss and "train_loss" not in loss:
            raise UsageError(f"The loss returned the terms {list(loss)}. Name the one to differentiate 'loss'.")
        loss = loss["loss" if "loss" in loss else "train_loss"]
    if not isinstance(loss, Tensor):
        raise UsageError(f"The loss returned a {type(loss).__name__}. Return a tensor, without .item().")
    if loss.numel() != 1:
        raise UsageError(f"The loss has shape {tuple(loss.shape)}. Reduce it to one number, as with .mean().")
    return loss
