"""Simulated scans of random ellipsoids, written in fastMRI's format."""

import os
import zlib
from pathlib import Path

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

import stepwatch as sw

from ..common import replacing
from .fourier import magnitude, to_kspace

SLICES = 8
_NOISE = 0.005
_HEADER = """<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>
<encodedSpace><matrixSize><x>{size}</x><y>{size}</y><z>1</z></matrixSize></encodedSpace>
<reconSpace><matrixSize><x>{size}</x><y>{size}</y><z>1</z></matrixSize></reconSpace>
<encodingLimits><kspace_encoding_step_1><minimum>0</minimum><maximum>{last}</maximum><center>{centre}</center>
</kspace_encoding_step_1></encodingLimits></encoding></ismrmrdHeader>"""


def cached_phantoms(count: int, size: int, coils: int) -> Path:
    """A folder of `count` volumes to train on, and a sixth as many to validate on. They are the same in every run."""
    version = zlib.crc32(Path(__file__).read_bytes())  # An edit to this file must not meet the old volumes.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    folder = cache / "stepwatch" / f"phantoms-{count}x{coils}x{size}-{version:08x}"
    for number, (part, volumes) in enumerate((("train", count), ("val", max(1, count // 6)))):
        home = folder / f"{'multicoil' if coils > 1 else 'singlecoil'}_{part}"
        try:
            home.mkdir(parents=True, exist_ok=True)
            for index in range(volumes):
                if not (path := home / f"phantom_{part}_{index:04}.h5").exists():
                    write_phantom(path, size, coils, np.random.default_rng([number, index]))
        except OSError as error:
            raise sw.UsageError(f"Cannot write phantoms: {error}. Point XDG_CACHE_HOME at another folder.") from None
    return folder


def write_phantom(path: Path, size: int, coils: int, rng: np.random.Generator) -> None:
    across = np.linspace(-1, 1, size)
    points = np.stack(np.meshgrid(np.linspace(-0.4, 0.4, SLICES), across, across, indexing="ij"), axis=-1)
    # Without phase, k-space is its own mirror image, and half of the missing lines come for free.
    image = _tissue(points, rng) * (1 + 0.2 * _smooth(points, rng)) * np.exp(1.5j * _smooth(points, rng))
    images = image[:, None] * _coil_maps(points[0], coils, rng)
    images += _NOISE * (rng.normal(size=images.shape) + 1j * rng.normal(size=images.shape))
    kspace = to_kspace(torch.from_numpy(images.astype(np.complex64)))
    target = magnitude(kspace, size, size).numpy()
    with replacing(path) as partial, h5py.File(partial, "w") as file:
        file["kspace"] = kspace.numpy() if coils > 1 else kspace[:, 0].numpy()
        file["reconstruction_rss" if coils > 1 else "reconstruction_esc"] = target
        file["ismrmrd_header"] = _HEADER.format(size=size, last=size - 1, centre=size // 2)
        file.attrs.update(max=float(target.max()), acquisition="PHANTOM", simulated=True)


def _tissue(points: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """A body with a bright rim, and organs inside it."""
    radius = _radius(points, rng.uniform(-0.05, 0.05, 3), rng.uniform(0.65, 0.92, 3), rng)
    tissue = np.where(radius < 0.88, rng.uniform(0.25, 0.5), rng.uniform(0.7, 1.0)) * (radius < 1)
    for _ in range(rng.integers(6, 12)):
        organ = _radius(points, rng.uniform(-0.45, 0.45, 3), rng.uniform(0.1, 0.4, 3), rng) < 1
        tissue[organ & (radius < 0.88)] = rng.uniform(0.05, 1.0)
    return tissue


def _radius(
    points: NDArray[np.float64], centre: NDArray[np.float64], axes: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.float64]:
    """1 on the surface of an ellipsoid that is turned at random."""
    turn = np.linalg.qr(rng.normal(size=(3, 3))).Q
    return np.linalg.norm((points - centre) @ turn / axes, axis=-1)


def _smooth(points: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    return np.cos(points @ rng.normal(0, 1.5, (3, 3)) + rng.uniform(0, 2 * np.pi, 3)).mean(axis=-1)


def _coil_maps(plane: NDArray[np.float64], coils: int, rng: np.random.Generator) -> NDArray[np.complex128]:
    """Coils on a ring, each of which sees best what is near it."""
    angles = 2 * np.pi * (np.arange(coils) / coils + rng.random())
    distance = np.abs(plane[..., 1] + 1j * plane[..., 2] - 1.3 * np.exp(1j * angles)[:, None, None])
    maps = np.exp(-(distance**2) / 2 + 1j * (0.5 * distance + angles[:, None, None]))
    return maps / np.linalg.norm(maps, axis=0)
