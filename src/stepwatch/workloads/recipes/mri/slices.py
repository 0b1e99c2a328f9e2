"""Volumes become batches of undersampled slices."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from .fourier import crop
from .masks import Masks
from .volumes import Volume

Batch = dict[str, Any]
Key = tuple[int, int, int]
"""A volume's number, a slice's number, and the seed of its mask."""


class Slices(Dataset[Batch]):
    """With `transpose`, half of the slices are undersampled by rows. All stay upright, so that they can be stacked."""

    def __init__(self, volumes: list[Volume], masks: Masks, *, transpose: bool = False) -> None:
        self.volumes, self.masks, self.transpose = volumes, masks, transpose
        for extent in {extent for volume in volumes for extent in volume.kspace_shape[1 if transpose else 2 :]}:
            masks.check_width(extent)

    def __getitem__(self, key: Key) -> Batch:
        number, index, seed = key
        volume, rng = self.volumes[number], np.random.default_rng(seed)
        kspace, target = volume.read(index)
        _, height, width = kspace.shape
        transposed = self.transpose and bool(rng.random() < 0.5)
        acquired = np.zeros((1, height, width), bool)
        acquired[..., volume.acquired.start : volume.acquired.stop] = True
        mask, centre = (
            torch.from_numpy(acquired & (lines[:, None] if transposed else lines))
            for lines in self.masks.draw(height if transposed else width, rng)
        )
        sample = {"kspace": kspace * mask, "mask": mask, "centre": centre, "target": crop(target, *volume.image_shape)}
        return (
            sample | {"file": volume.path.name, "slice": index} | ({"transposed": transposed} if self.transpose else {})
        )


class ShuffledBatches(Sampler[list[Key]]):
    """Slices of one shape together, with fresh masks. Every draw is made here, so workers change nothing."""

    def __init__(self, volumes: list[Volume], batch_size: int) -> None:
        self.batch_size = batch_size
        self.groups: dict[object, list[tuple[int, int]]] = {}
        for number, volume in enumerate(volumes):
            group = self.groups.setdefault((volume.kspace_shape, volume.image_shape), [])
            group += [(number, index) for index in range(volume.slices)]

    def __len__(self) -> int:
        return sum(len(range(0, len(group), self.batch_size)) for group in self.groups.values())

    def __iter__(self) -> Iterator[list[Key]]:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        batches: list[list[Key]] = []
        for group in self.groups.values():
            keys = [(group[at][0], group[at][1], int(rng.integers(2**62))) for at in rng.permutation(len(group))]
            batches += _chunks(keys, self.batch_size)
        yield from (batches[at] for at in rng.permutation(len(batches)))


def training_batches(slices: Slices, batch_size: int) -> DataLoader[Batch]:
    return DataLoader(slices, batch_sampler=ShuffledBatches(slices.volumes, batch_size))


def validation_batches(slices: Slices, batch_size: int) -> DataLoader[Batch]:
    """Volume after volume. The mask follows from the file's name, so that scores can be compared between runs."""
    batches: list[list[Key]] = []
    for number, volume in enumerate(slices.volumes):
        seed = zlib.crc32(volume.path.name.encode(errors="replace"))
        batches += _chunks([(number, index, seed) for index in range(volume.slices)], batch_size)
    return DataLoader(slices, batch_sampler=batches)


def _chunks(keys: list[Key], size: int) -> list[list[Key]]:
    return [keys[start : start + size] for start in range(0, len(keys), size)]
