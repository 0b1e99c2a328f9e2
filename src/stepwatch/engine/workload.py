"""What to train: a model, its batches, its loss and its optimizer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stepwatch.measure.counting import Count, as_count, count_batch
from stepwatch.records.errors import UsageError

_EXAMPLES = {
    "loss": "lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])",
    "optimizer": "lambda params: torch.optim.AdamW(params, lr=1e-3)",
    "forward": "lambda model, batch: model(batch[0])",
    "param_groups": "lambda model: [{'params': model.head.parameters()}]",
    "scheduler": "lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)",
    "evaluate": "lambda model, batches: {'top1': ...}",
    "count": "lambda batch: len(batch['ids'])",
}


@dataclass(kw_only=True)
class Workload:
    model: nn.Module
    batches: Iterable[Any]
    """Any iterable; a batch is any nest of tensors."""
    loss: Callable[[Any, Any], Any]
    """`loss(model, batch)`."""
    optimizer: Callable[[Any], Optimizer]
    """`optimizer(params)`: called once the model is on its device."""
    forward: Callable[[Any, Any], Any] | None = None
    """`forward(model, batch)`: what inference runs. By default, `loss` without gradients."""
    param_groups: Callable[[Any], Iterable[Any]] | None = None
    """`param_groups(model)`: what `optimizer` receives. By default, the trainable parameters."""
    scheduler: Callable[[Optimizer], Any] | None = None
    """`scheduler(optimizer)`: builds the rate schedule."""
    validation: Iterable[Any] | None = None
    """Held-out batches."""
    evaluate: Callable[[Any, Iterable[Any]], Mapping[str, Any]] | None = None
    """`evaluate(model, batches)`: named metrics. By default, the mean of the loss terms."""
    count: Callable[[Any], Any] | None = None
    """`count(batch)`: samples, (samples, tokens) or a Count, where they can't be read off the batch."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise UsageError(f"Workload's model must be an nn.Module, not {_kind(self.model)}.")
        for name in ("batches", "validation"):
            value = getattr(self, name)
            if value is None and name == "validation":
                continue
            is_one_batch = isinstance(value, Mapping) or hasattr(value, "shape")
            if is_one_batch or not (hasattr(value, "__iter__") or hasattr(value, "__getitem__")):
                raise UsageError(
                    f"Workload's {name} must be an iterable of batches, such as a DataLoader or a list, "
                    f"not {_kind(value)}. For one batch, write [batch]."
                )
        for name, example in _EXAMPLES.items():
            value = getattr(self, name)
            is_criterion = type(value).__module__ == nn.MSELoss.__module__  # These take (prediction, target).
            if is_criterion or not (callable(value) or (value is None and name not in ("loss", "optimizer"))):
                raise UsageError(f"Workload's {name} must be a function, not {_kind(value)}. Like: {name}={example}")

    def count_of(self, batch: Any) -> Count:
        return count_batch(batch) if self.count is None else as_count(self.count(batch))


def _kind(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
