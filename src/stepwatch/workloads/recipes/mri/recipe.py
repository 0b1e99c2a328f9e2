"""The options of `recipe:mri`, and the Workload that they make."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

import stepwatch as sw

from ..common import check_choice, check_number, check_whole, existing_folder, final_decay, read_weights, refuse_given
from .adversary import OrientationAdversary, WarmUp
from .masks import Masks
from .metrics import WINDOW, ReconstructionLoss
from .networks import ImageUNet, VariationalNetwork, reconstruct
from .phantoms import cached_phantoms
from .slices import Slices, training_batches, validation_batches
from .validation import Validation
from .volumes import Volume, find_volumes


def make(
    batch_size: int = 8,
    *,
    data: str | None = None,
    phantoms: int | None = None,
    size: int | None = None,
    coils: int | None = None,
    mask: str = "random",
    acceleration: int | Sequence[int] = 4,
    centre_fraction: float | Sequence[float] = 0.08,
    network: str = "unet",
    channels: int = 8,
    pools: int = 3,
    cascades: int | None = None,
    weights: str | None = None,
    l1_weight: float = 1.0,
    ssim_weight: float = 0.1,
    lr: float = 3e-3,
    steps: int = 576,
    adversary: float | None = None,
    adversary_warmup: int | None = None,
    adversary_lr: float | None = None,
    gradient_penalty: float | None = None,
) -> sw.Workload:
    """
    Args:
        data: A folder of fastMRI volumes. Without it, `phantoms` (96) are simulated, of `size` (64) and `coils` (1).
        mask: random, equispaced or offset.
        acceleration: With `centre_fraction`, one value or several. Each mask takes one pair.
        network: unet, or varnet with its `cascades` (4).
        weights: An earlier run to start from.
        steps: The length of the run, and of its rate schedule.
        adversary: The weight of the fooling term. At 0 the discriminator only watches.
        adversary_warmup: Steps before the fooling term begins; a quarter of `steps` by default.
        adversary_lr: The discriminator's rate; 0.003 by default.
        gradient_penalty: The weight of the discriminator's squared slope; 0.1 by default.
    """
    check_whole(1, batch_size=batch_size, channels=channels, pools=pools, steps=steps)
    check_number(0, l1_weight=l1_weight, ssim_weight=ssim_weight, lr=lr)
    if not (l1_weight or ssim_weight):
        raise sw.UsageError("l1_weight and ssim_weight are both 0, so nothing would be learnt. Raise one.")
    masks = Masks.from_options(mask, acceleration, centre_fraction)
    model = _network(network, channels, pools, cascades)
    if weights is not None:
        _start_from(weights, model)

    groups: dict[nn.Module, float] = {model: lr}
    extra_terms: dict[str, nn.Module] = {}
    hooks: list[sw.Hook] = []
    if adversary is None:
        unread = {"adversary_warmup": adversary_warmup, "adversary_lr": adversary_lr}
        refuse_given("without adversary=STRENGTH", gradient_penalty=gradient_penalty, **unread)
    else:
        warmup, rate, penalty = _or(adversary_warmup, steps // 4), _or(adversary_lr, 3e-3), _or(gradient_penalty, 0.1)
        check_whole(0, adversary_warmup=warmup)
        check_number(0, adversary=adversary, adversary_lr=rate, gradient_penalty=penalty)
        extra_terms["adversary"] = opponent = OrientationAdversary(adversary, penalty)
        groups[opponent] = rate
        hooks.append(WarmUp(opponent, warmup))

    train, held_out = _volumes(data, phantoms, size, coils)
    for volume in (*train, *held_out):
        if min(volume.image_shape) < (least := max(WINDOW, 2 ** (pools + 1))):
            raise sw.UsageError(
                f"{volume.path.name} has images of {volume.image_shape}, and with pools={pools} each side needs "
                f"{least} pixels. Use larger images or fewer pools."
            )
    validation = Validation(simulated=any(volume.simulated for volume in (*train, *held_out)))
    return sw.Workload(
        model=model,
        batches=training_batches(Slices(train, masks, transpose=adversary is not None), batch_size),
        validation=validation_batches(Slices(held_out, masks), batch_size),
        loss=ReconstructionLoss(l1_weight, ssim_weight),
        extra_terms=extra_terms,
        forward=reconstruct,
        evaluate=validation.evaluate,
        param_groups=lambda _: [{"params": [*part.parameters()], "lr": rate} for part, rate in groups.items()],
        optimizer=torch.optim.Adam,
        scheduler=partial(final_decay, steps=steps),
        hooks=[validation, *hooks],
        steps=steps,
        best="max:psnr",
        sharding="deal",
    )


def _network(network: str, channels: int, pools: int, cascades: int | None) -> nn.Module:
    check_choice(("unet", "varnet"), network=network)
    if network == "unet":
        refuse_given("without network=varnet", cascades=cascades)
        return ImageUNet(channels, pools)
    check_whole(1, cascades=_or(cascades, 4))
    return VariationalNetwork(channels, pools, _or(cascades, 4))


def _start_from(run: str, model: nn.Module) -> None:
    try:
        model.load_state_dict(read_weights(run))
    except RuntimeError:
        raise sw.UsageError(
            f"The weights in {run} are of another network. Give the network, channels, pools and cascades of that run."
        ) from None


def _volumes(
    data: str | None, phantoms: int | None, size: int | None, coils: int | None
) -> tuple[list[Volume], list[Volume]]:
    if data is not None:
        refuse_given("with data, since it describes phantoms", phantoms=phantoms, size=size, coils=coils)
        return find_volumes(existing_folder(data))
    count, side, channels = _or(phantoms, 96), _or(size, 64), _or(coils, 1)
    check_whole(1, phantoms=count, coils=channels)
    check_whole(8, size=side)
    return find_volumes(cached_phantoms(count, side, channels))


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
