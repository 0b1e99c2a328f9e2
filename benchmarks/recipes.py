"""Do the recipes' default runs reach their marks, and what does the orientation adversary achieve?

python benchmarks/recipes.py [mri] [ghn] [adversary] [--seeds 0 1 2] [--keep FOLDER]

`adversary` trains on from each default MRI run twice, with and without the fooling term. A fresh probe, which
neither run has met, then tries to tell the direction of undersampling from their reconstructions.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader

from stepwatch.workloads.recipes.common import read_weights
from stepwatch.workloads.recipes.mri.fourier import to_kspace
from stepwatch.workloads.recipes.mri.masks import Masks
from stepwatch.workloads.recipes.mri.networks import ImageUNet, reconstruct
from stepwatch.workloads.recipes.mri.phantoms import SLICES, write_phantom
from stepwatch.workloads.recipes.mri.slices import Slices
from stepwatch.workloads.recipes.mri.volumes import describe

SECONDS, GAIN_DB, TOP1 = 180, 6, 88
TRAINING_ON = ("steps=288", "adversary_warmup=96", "lr=0.001")
STRENGTH = 0.1
PROBE_VOLUMES = 150


def fit(recipe, seed, out, *options):
    """The last validation, and the command's wall and CPU seconds. A run that --keep holds is not repeated."""
    record = out.with_suffix(".json")
    if not record.exists():
        command = [sys.executable, "-m", "stepwatch", "fit", f"recipe:{recipe}", "--seed", str(seed), "--out", str(out)]
        began = os.times()
        done = subprocess.run([*command, *(["--model-kwargs", *options] if options else [])], capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        ended = os.times()
        seconds = [ended.elapsed - began.elapsed, sum(ended[2:4]) - sum(began[2:4])]
        record.write_text(json.dumps([json.loads((out / "summary.json").read_text())["validation"], seconds]))
    return json.loads(record.read_text())


def default_run(recipe, seed, folder):
    scores, (seconds, cpu_seconds) = fit(recipe, seed, folder / f"{recipe}-{seed}")
    if recipe == "mri":
        good = scores["psnr"] - scores["zero_filled_psnr"] >= GAIN_DB and scores["least_psnr_gain"] > 0
    else:
        good = scores["top1"] >= TOP1
    met = good and seconds <= SECONDS
    figures = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
    print(
        f"{recipe} seed {seed}: {seconds:.0f} s ({cpu_seconds:.0f} s of CPU)  {figures}  {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met


def probe_batches(folder):
    """Phantoms that no run has seen, with a mask of its own for each slice."""
    paths = [folder / f"probe-{number}.h5" for number in range(PROBE_VOLUMES)]
    for number, path in enumerate(paths):
        if not path.exists():
            write_phantom(path, 64, 1, np.random.default_rng([2, number]))
    slices = Slices([describe(path) for path in paths], Masks.from_options("random", 4, 0.08), transpose=True)
    keys = [[(number, at, number * SLICES + at) for at in range(SLICES)] for number in range(PROBE_VOLUMES)]
    return list(DataLoader(slices, batch_sampler=keys))


@torch.no_grad()
def probe(images_of, batches):
    """Logistic regression on the log power of each row and column of the spectrum: percent right on unseen volumes."""
    power = to_kspace(torch.cat([images_of(batch) for batch in batches])).abs().square()
    features = torch.cat([power.mean(1), power.mean(2)], dim=1).log().numpy()
    labels = torch.cat([batch["transposed"] for batch in batches]).numpy()
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    volumes = np.arange(len(labels)) // SLICES
    return 100 * cross_val_score(classifier, features, labels, groups=volumes, cv=GroupKFold(5)).mean()


def adversary(seeds, folder):
    batches, model = probe_batches(folder), ImageUNet(8, 3).eval()
    print(f"The probe on the targets, which have no direction: {probe(lambda batch: batch['target'], batches):.1f}%")
    for seed in seeds:
        fit("mri", seed, start := folder / f"mri-{seed}")
        for strength in (0, STRENGTH):
            out = folder / f"{'fooling' if strength else 'watching'}-{seed}"
            scores, _ = fit("mri", seed, out, f"weights={start}", f"adversary={strength}", *TRAINING_ON)
            lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
            own = [line["mean"]["discriminator_accuracy"] for line in lines if line["type"] == "epoch"][-1]
            model.load_state_dict(read_weights(out))
            fresh = probe(lambda batch: reconstruct(model, batch), batches)
            figures = f"psnr {scores['psnr']:.2f}  discriminator {own:.1f}%  fresh probe {fresh:.1f}%"
            print(f"adversary={strength} seed {seed}: {figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["mri", "ghn", "adversary"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {"mri", "ghn", "adversary"}:
        parser.error(f"unknown part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        recipes = [part for part in arguments.parts if part != "adversary"]
        met = [default_run(recipe, seed, folder) for recipe in recipes for seed in arguments.seeds]
        if "adversary" in arguments.parts:
            adversary(arguments.seeds, folder)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
