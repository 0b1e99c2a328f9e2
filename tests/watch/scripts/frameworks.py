"""Each framework's real trainer, with its callback and under the probe at once. Both must count the same."""

import json
import pickle
from pathlib import Path

import lightning
import torch
import transformers
from fakes import Clock
from forking import case, run_cases
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

import stepwatch.monitor.lightning
import stepwatch.monitor.mmengine
import stepwatch.monitor.transformers
from stepwatch.measure.device import Device

clock = Clock()
LIGHTNING = {"accelerator": "cpu", "enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def training_step(self, batch):
        clock.advance(len(batch) / 8)
        return self.layer(batch).sum()

    def validation_step(self, batch):
        clock.advance(5)
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class LitGan(Lit):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(3, 1)
        self.automatic_optimization = False

    def training_step(self, batch):
        clock.advance(len(batch) / 8)
        for optimizer in self.optimizers():
            self.manual_backward(self.critic(self.layer(batch)).sum())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.layer, self.critic)]


def fit_lightning(module, **options):
    callback = stepwatch.monitor.lightning.ThroughputCallback(1, device=Device(clock))
    logger = lightning.pytorch.loggers.CSVLogger(".")
    trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], logger=logger, **LIGHTNING, **options)
    trainer.fit(module, DataLoader(torch.ones(22, 3), 4), DataLoader(torch.ones(10, 3), 5))
    pickle.dumps(callback)
    return {"summary": callback.meter.summary(), "csv": Path(logger.log_dir, "metrics.csv").read_text()}


@case
def lightning_accumulating():
    return fit_lightning(Lit(), accumulate_grad_batches=2)


@case
def lightning_gan():
    return fit_lightning(LitGan())


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3)

    def forward(self, input_ids, attention_mask, labels=None):
        clock.advance(len(input_ids) / 8)
        return {"loss": self.table(input_ids).sum()}


@case
def transformers_accumulating():
    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **context):
            heard.append(dict(logs))

    heard = []
    rows = [{"input_ids": [1] * 8, "attention_mask": [1] * 5 + [0] * 3, "labels": 0}] * 22
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    options |= {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("trainer", use_cpu=True, report_to=[], **options)
    callback = stepwatch.monitor.transformers.ThroughputCallback(1, device=Device(clock))
    trainer = transformers.Trainer(
        Words(), arguments, train_dataset=rows, eval_dataset=rows[:16], callbacks=[Reporter(), callback]
    )
    trainer.train()
    return {"summary": callback.meter.summary(), "heard": heard, "left_wrapped": "log" in vars(trainer)}


class Model(BaseModel):
    """Of each epoch's steps, two take 9 s and the rest 0.5 s; in the second epoch, 1 s."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(3, 1), 0

    def forward(self, x, mode):
        clock.advance(9 if self.calls % 12 < 2 else 0.5 * (1 + self.calls // 12))
        self.calls += 1
        return {"loss": self.layer(torch.stack(x)).sum()}


def run_mmengine(ranks):
    hook = {"type": "ThroughputHook", "warmup_iters": 2}
    sampler = {"type": "DefaultSampler", "shuffle": False}
    runner = Runner(
        Model(),
        f"mm{ranks}",
        train_dataloader={"dataset": Rows(12 * 32 * ranks), "batch_size": 32, "sampler": sampler},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        train_cfg={"by_epoch": True, "max_epochs": 2},
        default_hooks={"checkpoint": None, "logger": {"type": "LoggerHook", "interval": 2}},
        log_processor={"mean_pattern": ".*"},
        custom_hooks=[hook],
        launcher="none" if ranks == 1 else "pytorch",
        env_cfg={"dist_cfg": {"backend": "gloo"}},
    )
    (hook,) = (hook for hook in runner.hooks if type(hook).__name__ == "ThroughputHook")
    hook._options["device"] = Device(clock)
    runner.train()
    if runner.rank == 0:
        lines = Path(runner.log_dir, "vis_data", "scalars.json").read_text().splitlines()
        return {"summary": hook.meter.summary(), "logged": [json.loads(line).get("avg throughput") for line in lines]}
    return None


class Rows(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"x": torch.ones(3)}


@case
def mmengine_alone():
    return run_mmengine(1)


@case(ranks=2, watched=False)
def mmengine_two_ranks():
    Runner.wrap_model = lambda self, wrapper, model: model  # MMEngine wraps only for an accelerator.
    return run_mmengine(2)


run_cases()
