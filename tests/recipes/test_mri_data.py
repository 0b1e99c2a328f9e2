"""Files, masks and batches of recipe:mri."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import stepwatch as sw
from stepwatch.worker.failures import describe_failure
from stepwatch.workloads.recipes import mri
from stepwatch.workloads.recipes.mri.fourier import magnitude
from stepwatch.workloads.recipes.mri.masks import Masks
from stepwatch.workloads.recipes.mri.phantoms import cached_phantoms
from stepwatch.workloads.recipes.mri.volumes import describe, find_volumes

HEADER = """<?xml version="1.0" encoding="utf-8"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>
<encodedSpace><matrixSize><x>36</x><y>{width}</y></matrixSize></encodedSpace><encodingLimits><kspace_encoding_step_1>
<maximum>19</maximum><center>10</center></kspace_encoding_step_1></encodingLimits></encoding></ismrmrdHeader>"""
SMALL = {"channels": 2, "pools": 2, "centre_fraction": 0.15}


def write_scan(path, coils=3, width=24, slices=3):
    """As real scans are: oversampled, padded, of tiny magnitude and with a cropped target. Made with numpy alone."""
    rng = np.random.default_rng(width)
    kspace = 1e-5 * (rng.normal(size=(slices, coils, 36, width, 2)) @ [1, 1j])
    images = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, (2, 3)), norm="ortho"), (2, 3))
    left = (width - 18) // 2
    target = np.sqrt((np.abs(images) ** 2).sum(1))[:, 8:28, left : left + 18].astype(np.float32)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["kspace"] = (kspace if coils > 1 else kspace[:, 0]).astype(np.complex64)
        file["reconstruction_rss" if coils > 1 else "reconstruction_esc"] = target
        file["ismrmrd_header"] = HEADER.format(width=width).encode()
        file.attrs["max"] = target.max()
    return target


@pytest.fixture
def scans():
    for name, coils, width in (("train/a", 3, 24), ("train/b", 2, 27), ("train/c", 3, 24), ("val/d", 1, 24)):
        write_scan(f"scans/multicoil_{name}.h5", coils, width)
    Path("scans/multicoil_train/._a.h5").write_bytes(b"left by macOS")
    return "scans"


@pytest.mark.parametrize(("coils", "width"), [(1, 24), (3, 27)])
def test_full_kspace_gives_the_files_target(coils, width):
    stored = write_scan("a.h5", coils, width)
    volume = describe(Path("a.h5"))
    kspace, target = volume.read(1)
    assert_close(target, torch.from_numpy(stored[1] / stored.max()))
    assert_close(magnitude(kspace, 20, 18), target)
    assert volume.acquired == range(width // 2 - 10, width // 2 + 10)


@pytest.mark.parametrize("network", ["unet", "varnet"])
def test_scans_of_unlike_shapes_train_with_workers_and_the_adversary(scans, network, capsys):
    work = mri.make(4, data=scans, network=network, adversary=1.0, adversary_warmup=1, **SMALL)
    summary = sw.Trainer(work, sw.Settings(device="cpu", loader_workers=1)).fit(epochs=1, quiet=True)
    assert (summary.steps, summary.samples) == (3, 9)  # Six slices of one shape, and three of another.
    assert np.isfinite(list(summary.validation.values())).all()
    assert "simulated" not in capsys.readouterr().err


def test_padding_is_never_measured_and_transposed_slices_miss_rows(scans):
    torch.manual_seed(0)
    samples = list(mri.make(1, data=scans, adversary=1.0, **SMALL).batches)
    assert {bool(sample["transposed"]) for sample in samples} == {False, True}
    for sample in samples:
        mask = sample["mask"][0, 0]
        left = mask.shape[1] // 2 - 10
        inside = mask[:, left : left + 20]
        assert inside.sum() == mask.sum() and not inside.all()
        assert (inside == (inside[:, :1] if sample["transposed"] else inside[:1])).all()
        assert ((sample["kspace"][0] != 0) == mask).all()


def test_training_masks_are_fresh_and_validation_masks_are_fixed(scans):
    def masks(loader):
        return sorted((b["file"][0], int(b["slice"]), b["mask"][0, 0, 0].tolist()) for b in loader)

    work = mri.make(1, data=scans, **SMALL)
    assert masks(work.batches) != masks(work.batches)
    assert masks(work.validation) == masks(work.validation)
    assert len({tuple(mask) for *_, mask in masks(work.validation)}) == 1
    torch.manual_seed(0)
    alone = masks(work.batches)
    torch.manual_seed(0)
    assert masks(DataLoader(work.batches.dataset, batch_sampler=work.batches.batch_sampler, num_workers=1)) == alone


def test_one_folder_is_split_by_volume():
    for number in range(6):
        write_scan(f"flat/{number}.h5")
    train, held_out = ([volume.path.stem for volume in part] for part in find_volumes(Path("flat")))
    assert (train, held_out) == (["1", "2", "3", "4"], ["0", "5"])


def replace(name, value):
    def change(path):
        with h5py.File(path, "a") as file:
            del file[name]
            if value is not None:
                file[name] = value

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "truncated"),
        (lambda path: path.write_text("<html>403</html>"), "signature"),
        (replace("kspace", None), "no kspace"),
        (replace("kspace", np.zeros((3, 3, 36, 24))), "not complex"),
        (replace("reconstruction_rss", None), "no reconstruction_rss"),
        (replace("reconstruction_rss", np.ones((2, 20, 18))), "not 3 real images"),
        (replace("ismrmrd_header", "<a"), "unclosed"),
        (replace("ismrmrd_header", "<a/>"), "lacks"),
    ],
)
def test_a_broken_file_is_named_before_training(scans, damage, cause):
    damage(Path("scans/multicoil_train/c.h5"))
    with pytest.raises(sw.UsageError, match=rf"c\.h5: .*{cause}"):
        mri.make(data=scans, **SMALL)


def test_slices_are_read_lazily_and_a_bad_one_is_named(scans):
    work = mri.make(data=scans, **SMALL)
    with h5py.File("scans/multicoil_train/c.h5", "a") as file:
        file["kspace"][2, 0, 0, 0] = np.nan
    for workers in (0, 1):
        batches = iter(DataLoader(work.batches.dataset, batch_sampler=work.batches.batch_sampler, num_workers=workers))
        with pytest.raises(sw.UsageError) as caught:
            list(batches)
        list(batches)  # Ends the worker.
        assert re.fullmatch(r"Cannot use .*c\.h5: slice 2 holds NaN.*", describe_failure(caught.value).message)


def test_phantoms_have_phase_and_differ():
    train, held_out = find_volumes(cached_phantoms(2, 32, 4))
    slices = [volume.read(4) for volume in (*train, *held_out)]
    assert len({target.sum().item() for _, target in slices}) == 3
    kspace = describe(next(cached_phantoms(2, 32, 1).glob("*/*.h5"))).read(4)[0][0, 1:, 1:]
    assert (kspace - kspace.flip(0, 1).conj()).norm() > 0.1 * kspace.norm()
    assert slices[0][0].shape == (4, 32, 32) and train[0].simulated


def drawn(kind, width, acceleration=4, fraction=0.08, count=200):
    masks, rng = Masks.from_options(kind, acceleration, fraction), np.random.default_rng(0)
    return np.array([masks.draw(width, rng) for _ in range(count)]).transpose(1, 0, 2)


def test_random_masks_keep_the_centre_and_a_quarter_of_the_lines():
    masks, centres = drawn("random", 368)
    assert np.flatnonzero(centres[0]).tolist() == list(range(170, 199))  # 29 lines, from (368 - 29 + 1) // 2.
    assert masks[:, 170:199].all()
    assert masks.sum(1).mean() == pytest.approx(92, abs=1.5)  # Three standard errors.
    assert set(drawn("random", 368, (4, 8), (0.08, 0.04))[1].sum(1)) == {29, 15}


def test_equispaced_masks_take_every_offset():
    lines = {tuple(np.flatnonzero(mask)) for mask in drawn("equispaced", 12, fraction=0.1)[0]}
    assert lines == {(0, 4, 6, 8), (1, 5, 6, 9), (2, 6, 10), (3, 6, 7, 11)}


@pytest.mark.parametrize("width", [16, 17])
def test_offset_masks_hold_no_mirror_images(width):
    lines = {tuple(np.flatnonzero(mask) - 8) for mask in drawn("offset", width, fraction=0.06)[0]}
    assert lines == {(-7, -3, 0, 1, 5), (-5, -1, 0, 3, 7), (-5, 0, 3, 7), (-7, -3, 0, 5)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "nowhere"}, "nowhere is not one"),
        ({"data": "."}, "needs two or more .h5 volumes"),
        ({"data": ".", "coils": 2}, "coils would have no effect"),
        ({"mask": "magic"}, "Choose from random, equispaced, offset"),
        ({"acceleration": (4, 8)}, "one centre_fraction for each"),
        ({"centre_fraction": 0.5}, "over 1/4"),
        ({"phantoms": 2, "size": 32, "centre_fraction": 0.01}, "keeps 0 of 32"),
        ({"phantoms": 2, "size": 32, "pools": 5}, "needs 64 pixels"),
        ({"cascades": 2}, "without network=varnet"),
        ({"gradient_penalty": 1}, "without adversary"),
        ({"adversary": True}, "adversary must be a number"),
        ({"steps": 1e3}, "whole number"),
        ({"l1_weight": 0, "ssim_weight": 0}, "both 0"),
        ({"weights": "nowhere"}, "There is no nowhere"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(sw.UsageError, match=message):
        mri.make(**options)
