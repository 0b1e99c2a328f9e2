"""Networks, metrics and the adversary of recipe:mri."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from fit.aids import final_weights, fit, metrics, same_state
from PIL import Image
from skimage.metrics import normalized_root_mse, peak_signal_noise_ratio, structural_similarity
from torch.testing import assert_close

import stepwatch as sw
from stepwatch.workloads.recipes import mri
from stepwatch.workloads.recipes.mri.fourier import magnitude
from stepwatch.workloads.recipes.mri.networks import UNet, VariationalNetwork, reconstruct, standardise


def small(batch_size=4, **options):
    torch.manual_seed(0)
    return mri.make(batch_size, **{"phantoms": 12, "size": 32, "channels": 4, "pools": 2} | options)


def disturbed(model):
    """An untrained network makes no correction."""
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def test_the_unet_has_the_size_of_fastmris():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in UNet(1, 1, 32, 4).parameters()) == 7_756_097


def test_metrics_are_scikit_images_for_each_volume():
    work = small(3)  # A volume's 8 slices come in unequal batches.
    with torch.no_grad():
        found = work.evaluate(disturbed(work.model), work.validation)
        parts = [(b["target"], reconstruct(work.model, b), magnitude(b["kspace"], 32, 32)) for b in work.validation]
    volumes = zip(
        *(torch.cat(kind).double().view(2, 8, 32, 32).numpy() for kind in zip(*parts, strict=True)), strict=True
    )
    rows = [
        (
            peak_signal_noise_ratio(target, image, data_range=target.max()),
            structural_similarity(target, image, data_range=target.max(), channel_axis=0),
            normalized_root_mse(target, image) ** 2,
            peak_signal_noise_ratio(target, zero_filled, data_range=target.max()),
        )
        for target, image, zero_filled in volumes
    ]
    expected = dict(zip(["psnr", "ssim", "nmse", "zero_filled_psnr"], np.mean(rows, axis=0), strict=True))
    assert found == pytest.approx(expected | {"least_psnr_gain": min(row[0] - row[3] for row in rows)}, rel=1e-9)


def test_the_loss_is_the_weighted_sum_of_its_terms():
    work = small(l1_weight=0.01, ssim_weight=2.0)
    terms, *images = work.loss(work.model, next(iter(work.batches)))
    prediction, target = (each.detach().numpy() for each in images)
    l1, ssim = (
        np.abs(prediction - target).mean(),
        structural_similarity(target, prediction, data_range=1, channel_axis=0),
    )
    expected = {"loss": 0.01 * l1 + 2 * (1 - ssim), "l1": l1, "ssim_loss": 1 - ssim}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"mask": "offset"}, 72), ({"network": "varnet", "cascades": 2, "coils": 2, "mask": "offset"}, 36)],
)
def test_a_short_run_beats_zero_filling_on_every_volume(options, steps, capsys):
    _, summary = fit(small(steps=steps, lr=0.01, **options), out="run")
    assert summary.validation["least_psnr_gain"] > 1
    assert "simulated" in capsys.readouterr().err
    report = json.loads(Path("run/volumes.json").read_text())
    assert (report["step"], report["simulated"], len(report["volumes"])) == (steps, True, 2)
    picture = np.array(Image.open("run/reconstruction.png"), float)[20:-20]
    target, zero_filled, image, error = np.split(picture, 4, axis=1)
    assert np.abs(image - target).mean() < np.abs(zero_filled - target).mean()
    assert np.median(np.abs(error - np.minimum(255, 4 * np.abs(image - target)))) <= 4

    assert same_state(small(weights="run", **options).model.state_dict(), final_weights("run"))
    with pytest.raises(sw.UsageError, match="of another network"):
        small(weights="run", channels=2)


def test_a_cascade_restores_the_measured_lines():
    """Whatever the first cascade does to them, the second one's pull of 1 undoes."""
    model = VariationalNetwork(2, 1, 2)
    disturbed(model.cascades[0])
    kspace, everything = torch.randn(1, 3, 9, 8, dtype=torch.complex64), torch.ones(1, 1, 9, 8, dtype=torch.bool)
    assert_close(model(kspace, everything, everything, 9, 8), magnitude(kspace, 9, 8))
    model.pull.data[1] = 0
    assert not torch.allclose(model(kspace, everything, everything, 9, 8), magnitude(kspace, 9, 8), atol=1e-3)


def test_transposed_slices_come_back_upright():
    work = small(8, adversary=1.0)
    batch = next(iter(work.batches))
    assert 0 < batch["transposed"].sum() < 8
    assert_close(reconstruct(work.model, batch), magnitude(batch["kspace"], 32, 32))

    def columns_only(kspace, mask, centre, height, width):
        assert (mask == mask[:, :, :1]).all()
        return magnitude(kspace, height, width)

    assert_close(reconstruct(columns_only, batch), magnitude(batch["kspace"], 32, 32))


def test_each_of_the_adversarys_terms_reaches_one_player():
    work = small(adversary=0.5, gradient_penalty=0.25)
    model, adversary, batch = disturbed(work.model), work.extra_terms["adversary"], next(iter(work.batches))
    terms = adversary(model, batch, reconstruct(model, batch), batch["target"])

    def reaches(term, player):
        gradients = torch.autograd.grad(terms[term], [*player.parameters()], retain_graph=True, allow_unused=True)
        return any(gradient is not None and gradient.any() for gradient in gradients)

    assert reaches("fooling_loss", model) and not reaches("fooling_loss", adversary)
    for term in ("discriminator_loss", "gradient_penalty"):
        assert reaches(term, adversary) and not reaches(term, model)
    assert_close(terms["loss"], terms["discriminator_loss"] + terms["gradient_penalty"] / 4 + terms["fooling_loss"] / 2)
    images = standardise(reconstruct(model, batch).unsqueeze(1))[0].detach()
    slopes = [torch.autograd.functional.jacobian(adversary.discriminator, image[None]) for image in images]
    assert_close(terms["gradient_penalty"], sum(slope.square().sum() for slope in slopes) / 4)


def test_in_training_fooling_leaves_the_discriminator_alone_and_waits_for_the_warm_up():
    def after(steps, **options):
        work = small(adversary_warmup=2, **options)
        trainer, _ = fit(work, steps=steps, log_every=1)
        fooled = ["fooling_loss" in line["latest"] for line in metrics(trainer.folder, "step")]
        return work.model.state_dict(), work.extra_terms["adversary"].state_dict(), fooled

    watching, other_watcher = after(3, adversary=0), after(3, adversary=0, gradient_penalty=9, adversary_lr=0.1)
    fooling = after(3, adversary=10)
    assert same_state(watching[0], other_watcher[0]) and not same_state(watching[1], other_watcher[1])
    assert same_state(watching[1], fooling[1]) and not same_state(watching[0], fooling[0])
    assert fooling[2] == [False, False, True]


@pytest.mark.parametrize("precision", ["amp_bfloat16", "bfloat16"])
def test_narrow_types_stay_out_of_the_fourier_transforms(precision):
    def first_loss(**settings):
        work = small(phantoms=2, network="varnet", cascades=1, coils=2, adversary=1.0, adversary_warmup=0)
        disturbed(work.model)
        return fit(work, settings=settings, smoke=True)[0].state.losses["loss"]

    assert first_loss(precision=precision, channels_last=True) == pytest.approx(first_loss(), rel=0.02)
