"""Kill `stepwatch fit` with SIGKILL at random moments, resume it each time, and compare with an unbroken run.

python benchmarks/fit_kills.py [KILLS [FLAGS OF FIT ...]]
python benchmarks/fit_kills.py 20 --nproc 2 --parallel fsdp2
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw


def make():
    data = TensorDataset(torch.randn(200, 64), torch.randint(10, (200,)))
    return sw.Workload(
        model=nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)),
        batches=DataLoader(data, 10, shuffle=True, num_workers=1),
        validation=DataLoader(data, 100),
        loss=sw.ClassificationLoss(),
        optimizer=torch.optim.AdamW,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999),
    )


def command(out, steps, flags):
    fit = [sys.executable, "-m", "stepwatch", "fit", f"{__file__}:make", "--device", "cpu", *flags]
    return [*fit, "--out", str(out), "--steps", str(steps), "--resume"]


def saved_step(out):
    path = out / "checkpoints" / "last.pt"
    return torch.load(path, weights_only=True)["step"] if path.exists() else 0


def main(kills="20", *flags):
    with tempfile.TemporaryDirectory() as folder:
        broken, whole = Path(folder, "broken"), Path(folder, "whole")
        reached, inside_a_save = [], 0
        for _ in range(int(kills)):
            endless = [*command(broken, 10**9, flags), "--checkpoint-every", "3", "--quiet"]
            # A killed command cannot remove its temporary folder, so that is put in ours.
            options = {"env": os.environ | {"TMPDIR": folder}, "start_new_session": True}
            before = saved_step(broken)
            with subprocess.Popen(endless, **options) as process:
                while saved_step(broken) == before:  # Or on a slow machine every kill would come during start-up.
                    assert process.poll() is None, "it did not train"
                    time.sleep(0.05)
                time.sleep(random.uniform(0, 0.5))
                os.killpg(process.pid, signal.SIGKILL)
            reached.append(saved_step(broken))
            left = [*broken.glob("checkpoints/.last*.partial"), *sorted(broken.glob("checkpoints/last-shards-*"))[1:]]
            inside_a_save += bool(left)
        for out in (broken, whole):
            subprocess.run(command(out, reached[-1] + 10, flags), check=True, capture_output=True)
        first, second = (torch.load(out / "weights.pt", weights_only=True) for out in (broken, whole))
    same = all(torch.equal(first[name], second[name]) for name in second)
    print(f"Resumed from steps {reached}. {inside_a_save} kills left a half-written save.")
    print("The weights equal the unbroken run's." if same else "THE WEIGHTS DIFFER.")
    sys.exit(not same)


if __name__ == "__main__":
    main(*sys.argv[1:])
