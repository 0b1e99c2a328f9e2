"""Training scripts in six styles that know nothing of Stepwatch, each of which can be given a fault.

python benchmarks/watch_scripts.py STYLE CAUSE SECONDS

Each keeps its own count and clock, in truth-RANK.json.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

STYLE, CAUSE, SECONDS = sys.argv[1], sys.argv[2], float(sys.argv[3])
RANK = int(os.environ.get("RANK", 0))
ends, sizes, kept = [], [], []
evaluation_seconds = 0.0


def compute(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        hashlib.md5(b"busy" * 100)


def step_ended(samples, model):
    """Called straight after each update. Returns whether the time is up."""
    ends.append(time.perf_counter() - evaluation_seconds)
    sizes.append(samples)
    if CAUSE == "stall" and len(ends) % 12 == 0:
        torch.save(model.state_dict(), f"weights-{RANK}.pt")
        time.sleep(0.25)  # A slow disk
    elif CAUSE == "memory_growth":
        kept.append(torch.ones(2**20))
    elif CAUSE == "slowdown":
        kept.extend(torch.rand(6000).tolist())  # A metric that goes over every score so far
        sum(score**2 for score in kept)
    elif CAUSE == "straggler" and RANK == 1:
        compute(0.03)
    return ends[-1] - ends[0] > SECONDS


def evaluate(function):
    global evaluation_seconds
    started = time.perf_counter()
    with torch.no_grad():
        function()
    evaluation_seconds += time.perf_counter() - started


class Images(Dataset):
    def __init__(self, length):
        self.images, self.labels = torch.randn(length, 3, 24, 24), torch.randint(10, (length,))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if CAUSE == "input_bound":
            time.sleep(0.03 if STYLE == "gan" else 0.002)
        return self.images[index], self.labels[index]


def convnet():
    blocks = [(nn.Conv2d(width, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for width in (3, 32, 32)]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def classifier():
    """Epochs of a DataLoader with a short last batch, and validation."""
    model, loader, held_out = convnet(), DataLoader(Images(500), 16, shuffle=True), DataLoader(Images(96), 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    while True:
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if step_ended(len(x), model):
                return
        model.eval()
        evaluate(lambda: [F.cross_entropy(model(x), y).item() for x, y in held_out])


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(256, 64), nn.Linear(64, 256)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)))

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.head(self.blocks(self.table(input_ids))).flatten(0, 1), labels.flatten())}


def gpt():
    """As nanoGPT: no DataLoader, accumulation, and the next batch made between forward and backward."""
    model, text = Language(), torch.randint(256, (100_000,))
    optimizer = torch.optim.AdamW(model.parameters())
    run = torch.compile(model, backend="eager", dynamic=False) if CAUSE == "recompiles" else model

    def get_batch():
        if CAUSE == "input_bound":
            compute(0.015)
        length = 32 + (len(ends) % 6 if CAUSE == "recompiles" else 0)
        rows = torch.stack([text[start : start + length + 1] for start in torch.randint(99_000, (8,))])
        return rows[:, :-1], rows[:, 1:]

    x, y = get_batch()
    while True:
        if len(ends) % 40 == 0 and CAUSE != "recompiles":
            model.eval()
            evaluate(lambda: [model(*get_batch())["loss"].item() for _ in range(5)])
            model.train()
        for _ in range(2):
            loss = run(x, y)["loss"] / 2
            x, y = get_batch()
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step_ended(16, model) and len(ends) > 20:
            return
        optimizer.zero_grad()


def gan():
    """Two optimizers, and a loader with a worker."""
    maker = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 3 * 24 * 24), nn.Unflatten(1, (3, 24, 24)))
    critic, loader = convnet(), DataLoader(Images(400), 8, num_workers=1, persistent_workers=True)
    for_maker, for_critic = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
    while True:
        for x, _ in loader:
            fake = maker(torch.randn(len(x), 32))
            for_critic.zero_grad()
            (F.softplus(-critic(x)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
            for_critic.step()
            for_maker.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_maker.step()
            if step_ended(len(x), maker):
                return


def ddp():
    """Under torchrun, with BatchNorm."""
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(convnet())
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(Images(16 * int(25 * SECONDS)), 16)
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        step_ended(len(x), model)
    torch.distributed.destroy_process_group()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = convnet()

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, outputs, batch, index):
            self.trainer.should_stop = step_ended(len(batch[0]), self)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(max_epochs=-1, logger=False, enable_checkpointing=False)
    trainer.fit(Module(), DataLoader(Images(800), 16))


def transformers():
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **context):
            self.is_over = step_ended(16, model)

        def on_step_end(self, args, state, control, **context):
            control.should_training_stop = self.is_over

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (1600, 32))]
    options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "num_train_epochs": 99}
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no", **options)
    transformers.Trainer(Language(), arguments, train_dataset=rows, callbacks=[Clock()]).train()


if __name__ == "__main__":
    if CAUSE == "anomaly_mode":
        torch.autograd.set_detect_anomaly(True)
    if CAUSE == "oversubscribed":
        torch.set_num_threads(4 * os.cpu_count())
    {style.__name__: style for style in (classifier, gpt, gan, ddp, lightning, transformers)}[STYLE]()
    Path(f"truth-{RANK}.json").write_text(json.dumps({"ends": ends, "sizes": sizes}))
