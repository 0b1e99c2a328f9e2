"""Scores for each held-out volume, and a picture of one."""

import json
import sys
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

import stepwatch as sw

from ..common import replacing
from .fourier import magnitude
from .metrics import nmse, psnr, ssim
from .networks import reconstruct
from .slices import Batch

_ERROR_GAIN = 4
_CAPTION = 20


class Validation(sw.Hook):
    """`evaluate` does the scoring. As a hook, it then leaves volumes.json and reconstruction.png in the run folder."""

    def __init__(self, *, simulated: bool) -> None:
        self.simulated = simulated
        self.scores: dict[str, dict[str, float]] = {}
        self.panels: dict[str, Tensor] = {}

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        self.scores = {}
        for name, parts in groupby(batches, key=lambda batch: batch["file"][0]):  # One volume in memory at a time.
            images = [_images(model, batch) for batch in parts]
            target, zero_filled, prediction = torch.cat(images, dim=1)
            if not self.scores:
                middle, maximum = len(target) // 2, target.max()
                self.panels = {
                    "target": target[middle] / maximum,
                    "zero-filled": zero_filled[middle] / maximum,
                    "reconstruction": prediction[middle] / maximum,
                    f"error x {_ERROR_GAIN}": _ERROR_GAIN * (prediction - target)[middle].abs() / maximum,
                }
            self.scores[name] = {
                "psnr": psnr(prediction, target).item(),
                "ssim": ssim(prediction, target, target.max()).item(),
                "nmse": nmse(prediction, target).item(),
                "zero_filled_psnr": psnr(zero_filled, target).item(),
            }
        volumes = list(self.scores.values())
        means = {metric: fmean(volume[metric] for volume in volumes) for metric in volumes[0]}
        return means | {"least_psnr_gain": min(volume["psnr"] - volume["zero_filled_psnr"] for volume in volumes)}

    def on_run_start(self, state: sw.TrainingState) -> None:
        if self.simulated and state.rank == 0:
            print("These volumes are simulated phantoms. For real scans: --model-kwargs data=FOLDER", file=sys.stderr)

    def on_evaluation_end(self, state: sw.TrainingState) -> None:
        if state.rank != 0:
            return
        with replacing(state.folder / "volumes.json") as partial:
            report = {"step": state.step, "simulated": self.simulated, "volumes": self.scores}
            partial.write_text(json.dumps(report, indent=2) + "\n")
        title = f"{next(iter(self.scores))}{' (simulated)' if self.simulated else ''}, step {state.step:,}"
        _draw(self.panels, title, state.folder / "reconstruction.png")


def _images(model: nn.Module, batch: Batch) -> Tensor:
    target = batch["target"].float()
    images = [target, magnitude(batch["kspace"], *target.shape[-2:]), reconstruct(model, batch)]
    return torch.stack(images).cpu().double()


def _draw(panels: dict[str, Tensor], title: str, path: Path) -> None:
    strip = torch.cat(list(panels.values()), dim=1).nan_to_num().clamp(0, 1)
    zoom = max(1, 1024 // strip.shape[1])
    pixels = (255 * strip).round().byte().repeat_interleave(zoom, dim=0).repeat_interleave(zoom, dim=1)
    height, width = pixels.shape
    picture = Image.new("L", (width, height + 2 * _CAPTION), "white")
    picture.paste(Image.fromarray(pixels.numpy()), (0, _CAPTION))
    pen = ImageDraw.Draw(picture)
    for column, caption in enumerate(panels):
        pen.text((column * width // len(panels) + 4, 2), caption, "black", font_size=14)
    pen.text((4, height + _CAPTION + 2), title.encode("ascii", "replace").decode(), "black", font_size=14)
    with replacing(path) as partial:
        picture.save(partial, "PNG")
