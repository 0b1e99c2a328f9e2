"""Data and training of recipe:ghn."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fit.aids import fit, metrics
from PIL import Image
from sklearn.metrics import top_k_accuracy_score
from torch import nn
from torch.testing import assert_close

import stepwatch as sw
from stepwatch.workloads.recipes import ghn
from stepwatch.workloads.recipes.ghn.architectures import Network
from stepwatch.workloads.recipes.ghn.images import load_images


def small(**options):
    torch.manual_seed(0)
    work = ghn.make(8, **{"architectures": 8, "meta_batch": 2} | options)
    for group in work.evaluate.held_out.values():
        del group[2:]  # Validating 50 networks would take most of these tests' time.
    return work


def write_pictures(folder, counts):
    """Every picture has a shade of its own, within its class's range."""
    for label, (name, count) in enumerate(counts.items()):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            Image.new("L" if number % 2 else "RGB", (9, 7), f"#{f'{label * 80 + number:02x}' * 3}").save(
                f"{folder}/{name}/{number}.PNG"
            )


def write_cifar(folder):
    Path(folder).mkdir(parents=True)
    for number, name in enumerate([*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]):
        red = bytes(range(32)) * 32
        Path(folder, name).write_bytes((bytes([number]) + red + bytes([0]) * 1024 + bytes([255]) * 1024) * 2)


def test_a_short_run_learns_and_serves_a_users_network():
    """Shades, as digits take hundreds of steps. benchmarks/recipes.py has those."""
    write_pictures("pictures", {"dark": 5, "grey": 5, "light": 5})
    work = small(data="pictures", size=4, steps=70, lr=0.005, hidden=16, channels=8)
    scores = fit(work, out="run")[1].validation
    assert scores["top1"] > 80 and min(scores["wider_top1"], scores["deeper_top1"]) > 45 > scores["untrained_top1"]
    assert {"loss", "main_loss", "aux_loss", "top1", "top5", "grad_norm"} <= metrics("run", "step")[-1][
        "average"
    ].keys()

    (calibration, _), (images, labels) = (part[list(range(len(part)))] for part in load_images("pictures", 4))
    stages = [(nn.Conv2d(n, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()) for n in (3, 16)]
    model = nn.Sequential(*sum(stages, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    ghn.fill_weights(ghn.load_hypernetwork("run"), model, calibration)
    assert torch.equal(model.eval()(images).argmax(1), labels)


def test_validation_counts_every_image_once():
    """The 360 digits come in unequal batches."""
    work, (_, held_out) = small(), load_images()
    images, labels = held_out[list(range(360))]
    with torch.no_grad():
        scores = work.evaluate(work.model, work.validation)
        networks = [Network(each, 1, 10) for each in work.evaluate.held_out["unseen"]]
        logits = torch.cat(
            [ghn.fill_weights(work.model, n, work.evaluate.calibration).eval()(images) for n in networks]
        )
    for k in (1, 5):
        expected = 100 * top_k_accuracy_score(labels.repeat(len(networks)), logits, k=k)
        assert scores[f"top{k}"] == pytest.approx(expected, abs=1e-3)
    assert scores["untrained_top1"] == scores["top1"]
    assert torch.cdist(work.evaluate.calibration.flatten(1), images.flatten(1)).min() > 0.1


@pytest.mark.parametrize("precision", ["amp_bfloat16", "amp_float16", "bfloat16"])
def test_narrow_types_give_nearly_the_same_loss(precision):
    def first_loss(**settings):
        work = small(data="pictures", size=4, hidden=8, channels=8)
        return fit(work, settings=settings, smoke=True)[0].state.losses["loss"]

    write_pictures("pictures", {"dark": 5, "light": 5})
    assert first_loss(precision=precision) == pytest.approx(first_loss(), rel=0.01)


def test_digits_are_split_without_overlap():
    train, held_out = (part[list(range(len(part)))][0] for part in load_images())
    assert (train.shape, held_out.shape) == ((1437, 1, 8, 8), (360, 1, 8, 8))
    assert (train.min(), train.max()) == (-1, 1)
    assert torch.cdist(train.flatten(1), held_out.flatten(1)).min() > 0.1


def test_cifars_binary_version_is_read():
    write_cifar("data/cifar-10-batches-bin")
    train, held_out = load_images("data")
    images, labels = train[[0, 9]]
    assert (len(train), labels.tolist(), held_out.labels.tolist()) == (10, [0, 4], [5, 5])
    assert_close(images[1, :, 20, 17], torch.tensor([17 / 127.5 - 1, -1, 1]))

    Path("data/cifar-10-batches-bin/data_batch_3.bin").write_bytes(bytes(4000))
    with pytest.raises(sw.UsageError, match=r"data_batch_3\.bin is cut short"):
        load_images("data")
    Path("data/cifar-10-batches-bin/data_batch_3.bin").unlink()
    with pytest.raises(sw.UsageError, match=r"Cannot read .*data_batch_3\.bin"):
        load_images("data")


def test_cifars_pickles_are_not_opened():
    Path("cifar-10-batches-py").mkdir()
    with pytest.raises(sw.UsageError, match=r"pickle.*cifar-10-binary"):
        load_images(".")


def test_a_folder_of_pictures_is_split_and_trained_on():
    write_pictures("pictures", {"ant": 5, "bee": 6, "cat": 5})
    train, held_out = load_images("pictures", 4)
    images, labels = held_out[[0, 1, 2]]
    assert (len(train), labels.tolist(), images.shape) == (13, [0, 1, 2], (3, 3, 4, 4))
    assert ((images[:, 0, 0, 0] + 1) * 127.5).round().tolist() == [4, 84, 164]
    scores = fit(small(data="pictures", size=4), settings={"loader_workers": 1}, smoke=True)[1].validation
    assert scores["top5"] == 100 and np.isfinite(list(scores.values())).all()

    Path("pictures/bee/2.PNG").write_text("not a picture")
    with pytest.raises(sw.UsageError, match=r"bee.2\.PNG"):
        small(data="pictures")


def test_validation_labels_follow_the_training_classes():
    write_pictures("pictures/train", {"ant": 1, "bee": 1, "cat": 1})
    write_pictures("pictures/val", {"cat": 2})
    assert load_images("pictures")[1].labels.tolist() == [2, 2]
    write_pictures("pictures/val", {"dog": 1})
    with pytest.raises(sw.UsageError, match="has the class dog"):
        load_images("pictures")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "."}, "two or more classes"),
        ({"size": 16}, "size would have no effect"),
        ({"hidden": 30}, "multiple of 4"),
        ({"meta_batch": 9}, "needs as many architectures"),
        ({"lr": "fast"}, "lr must be a number"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(sw.UsageError, match=message):
        small(**options)
