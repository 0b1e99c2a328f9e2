"""The options of `recipe:ghn`, and the Workload that they make."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

import stepwatch as sw

from ..common import check_number, check_whole, final_decay
from .architectures import Network, draw_architectures
from .graphs import extract_graph
from .hypernetwork import Design, Hypernetwork
from .images import load_images
from .meta_batches import Batch, meta_batches
from .validation import Validation

_CALIBRATION_IMAGES = 256
_VALIDATION_BATCH = 128


def make(
    batch_size: int = 32,
    *,
    data: str | None = None,
    size: int | None = None,
    architectures: int = 300,
    meta_batch: int = 4,
    hidden: int = 32,
    channels: int = 32,
    kernel: int = 3,
    cutoff: int = 50,
    auxiliary_weight: float = 0.4,
    lr: float = 2e-3,
    weight_decay: float = 1e-5,
    steps: int = 1200,
) -> sw.Workload:
    """
    Args:
        data: A folder with CIFAR-10's binary version, or with a folder of pictures for each class. By default, digits.
        size: The side that pictures are resized to; 32 by default.
        architectures: How many are generated to train on. Each step takes `meta_batch` of them.
        hidden: The length of a node's state.
        channels: With `kernel`, the largest block that is decoded. Larger layers repeat it.
        cutoff: The longest path that becomes a virtual edge.
        steps: The length of the run, and of its rate schedule.
    """
    check_whole(1, architectures=architectures, meta_batch=meta_batch, channels=channels, kernel=kernel)
    check_whole(1, cutoff=cutoff, steps=steps)
    check_whole(2, batch_size=batch_size)
    check_whole(4, hidden=hidden)
    check_number(0, auxiliary_weight=auxiliary_weight, lr=lr, weight_decay=weight_decay)
    if hidden % 4:
        raise sw.UsageError(f"hidden is shared by a shape's four extents. Give a multiple of 4, not {hidden}.")
    if meta_batch > architectures:
        raise sw.UsageError(f"A meta_batch of {meta_batch} needs as many architectures, not {architectures}.")

    train, held_out = load_images(data, size)
    calibration, _ = train[np.random.default_rng(0).permutation(len(train))[:_CALIBRATION_IMAGES].tolist()]
    drawn = draw_architectures(architectures)
    with torch.device("meta"):  # They only ever run on predicted weights and on each batch's statistics.
        networks = [
            Network(each, calibration.shape[1], train.classes, running_stats=False) for each in drawn.pop("train")
        ]
    graphs: dict[nn.Module, Any] = {network: extract_graph(network) for network in networks}
    classify = sw.ClassificationLoss(auxiliary_weight=auxiliary_weight)

    def loss(hypernetwork: Hypernetwork, batch: Batch) -> Any:
        return sw.mean_loss(
            classify,
            [networks[number] for number in sorted(batch["networks"])],
            (batch["images"], batch["labels"]),
            weights=lambda own: hypernetwork([graphs[network] for network in own]),
            over_ranks=True,
            vectorize=False,  # No two are alike.
        )

    model = Hypernetwork(Design(train.classes, hidden, channels, kernel, cutoff))
    in_order = BatchSampler(range(len(held_out)), _VALIDATION_BATCH, drop_last=False)
    return sw.Workload(
        model=model,
        batches=meta_batches(train, batch_size, architectures, meta_batch),
        validation=DataLoader(held_out, batch_size=None, sampler=in_order),  # type: ignore[arg-type]
        loss=loss,
        evaluate=Validation(model, drawn, calibration),
        optimizer=partial(torch.optim.Adam, lr=lr, weight_decay=weight_decay),
        scheduler=partial(final_decay, steps=steps),
        clip_grad=5.0,
        steps=steps,
        best="max:top1",
        sharding="same",
    )
