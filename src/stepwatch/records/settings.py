"""How a step runs, apart from what it trains."""

import dataclasses
import os
import tomllib
from dataclasses import dataclass
from typing import Any, Self

from stepwatch.records.errors import UsageError, choose
from stepwatch.records.files import read_text
from stepwatch.records.options import check_names, check_number, option
from stepwatch.records.run import check_version

FORMAT_VERSION = 1
PRECISIONS = ("float32", "amp_float16", "amp_bfloat16", "float16", "bfloat16")
LOADER_SETTINGS = ("loader_workers", "prefetch_factor", "pin_memory")
_COMPILERS = ("torchcompile", "torchscript", "aot_autograd")
_CHOICES = {
    "precision": (*PRECISIONS, "amp", "tf32"),
    "torchcompile_mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "fuser": ("te", "old", "nvfuser", "none"),
    "clip_mode": ("norm", "value", "agc"),
    "nonfinite": ("stop", "skip", "strict", "debug"),
    "parallel": ("ddp", "fsdp2"),
    "optimizer_impl": ("fused", "foreach", "for-loop"),
    "attention": ("flash", "efficient", "cudnn", "math"),
    "allocator": ("keep", "huge-pages"),
}


def _switch(default: bool | None, help: str, name: str) -> Any:
    return option(default, help, negative=f"--no-{name}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults train exactly as a plain loop would, and change none of torch's global switches."""

    device: str | None = option(None, "cpu, cuda, cuda:1, mps or xpu. By default, the best one present.")
    precision: str = option("float32", "float32, amp_float16 (or amp), amp_bfloat16, float16, bfloat16 or tf32.")
    tf32: bool | None = _switch(None, "Allow TF32 in float32 products. By default, torch's choice.", "tf32")
    channels_last: bool = _switch(False, "Lay out images and convolutions as NHWC.", "channels-last")
    torchcompile: str | None = option(None, "Use torch.compile, with this backend (inductor if none is named).")
    torchcompile_mode: str | None = option(None, "default, reduce-overhead, max-autotune or ...-no-cudagraphs.")
    torchscript: bool = _switch(False, "Run the model through torch.jit.script.", "torchscript")
    aot_autograd: bool = _switch(False, "Run the model through AOT autograd's fusion.", "aot-autograd")
    fuser: str | None = option(None, "TorchScript's fuser: te, old, nvfuser or none.")
    grad_checkpointing: bool = _switch(False, "Recompute activations in backward.", "grad-checkpointing")
    clip_grad: float | None = option(None, "Clip gradients at this value.")
    clip_mode: str = option("norm", "norm (the default), value or agc (adaptive).")
    accumulate: int = option(1, "Batches in each update.")
    nonfinite: str = option("stop", "On NaN or infinity: stop (the default), skip, strict or debug.")
    parallel: str = option("ddp", "How several ranks hold the model: ddp (the default) or fsdp2.")
    find_unused_parameters: bool = _switch(
        True, "Let a DDP step leave parameters out. On by default.", "find-unused-parameters"
    )
    threads: int | None = option(None, "torch's CPU threads. By default, torch's choice.")
    cudnn_benchmark: bool | None = _switch(None, "Let cuDNN time its algorithms.", "cudnn-benchmark")
    micro_batches: int = option(1, "Split each batch into this many passes, to save memory.")
    optimizer_impl: str | None = option(None, "fused, foreach or for-loop. By default, the optimizer's own choice.")
    attention: str | None = option(None, "The attention kernel to prefer: flash, efficient, cudnn or math.")
    allocator: str | None = option(None, "keep: glibc holds on to freed memory. huge-pages: in 2 MiB pages too.")
    flush_denormal: bool = _switch(False, "Treat tiny floats as 0 on the CPU.", "flush-denormal")
    onednn_linear: bool = _switch(False, "Run float32 matrix products through oneDNN.", "onednn-linear")
    loader_workers: int | None = option(None, "num_workers of the training DataLoader.")
    prefetch_factor: int | None = option(None, "Batches that each loader worker reads ahead.")
    pin_memory: bool | None = _switch(None, "Have the training DataLoader pin its batches.", "pin-memory")
    tuned_on: str | None = dataclasses.field(default=None, compare=False)
    """The hardware that `tune` chose these for. Using them on any other gives a warning."""

    def __post_init__(self) -> None:
        for name, value in self._spelt_out().items():
            object.__setattr__(self, name, value)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type in (bool, bool | None) and not isinstance(value, field.type):  # type: ignore[arg-type]
                raise UsageError(f"{field.name} must be true or false, not {value!r}.")
        check_number("clip_grad", self.clip_grad, above=True)
        check_number("accumulate", self.accumulate or 0, whole=True, low=1, high=100_000)
        check_number("threads", self.threads, whole=True, low=1, high=4096)
        check_number("micro_batches", self.micro_batches or 0, whole=True, low=1, high=100_000)
        check_number("loader_workers", self.loader_workers, whole=True, high=1024)
        check_number("prefetch_factor", self.prefetch_factor, whole=True, low=1, high=10_000)
        if not isinstance(self.tuned_on, str | None):
            raise UsageError(f"tuned_on must be text, not {self.tuned_on!r}. Delete that line.")
        compilers = [name for name in _COMPILERS if getattr(self, name)]
        if len(compilers) > 1:
            raise UsageError(f"{' and '.join(compilers)} exclude each other. Choose one.")
        if self.torchscript and self.grad_checkpointing:
            raise UsageError("TorchScript cannot recompute activations. Drop torchscript or grad_checkpointing.")
        if self.parallel == "fsdp2" and (self.torchscript or self.aot_autograd or self.channels_last):
            raise UsageError("fsdp2 cannot be combined with torchscript, aot_autograd or channels_last. Use ddp.")
        if self.torchcompile_mode and not self.torchcompile:
            raise UsageError("torchcompile_mode has no effect without torchcompile. Add --torchcompile.")

    def _spelt_out(self) -> dict[str, Any]:
        """Aliases and other letter cases in their one stored form."""
        if whole := {"bf16": "bfloat16", "fp16": "float16"}.get(str(self.precision).lower().removesuffix("-mixed")):
            raise UsageError(
                f"Unknown precision {self.precision!r}. Write amp_{whole} for mixed precision, "
                f"or {whole} to cast the weights."
            )
        values: dict[str, Any] = {
            name: choose(name, getattr(self, name), known)
            for name, known in _CHOICES.items()
            if getattr(self, name) is not None or getattr(Settings, name) is not None
        }
        if values["precision"] == "amp":
            values["precision"] = "amp_float16"
        elif values["precision"] == "tf32":
            if self.tf32 is False:
                raise UsageError("precision tf32 contradicts tf32 = false. Choose one.")
            values |= {"precision": "float32", "tf32": True}
        backend: object = self.torchcompile
        if not isinstance(backend, str | bool | None):
            raise UsageError(f"torchcompile must be true, false or a backend's name, not {backend!r}.")
        if isinstance(backend, str):
            backend = {"true": True, "false": False, "none": False}.get(backend.lower(), backend)
        values["torchcompile"] = "inductor" if backend is True else backend or None
        if self.device is not None:
            values["device"] = str(self.device).strip().lower()
        return values

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Choosing a compiler drops the one chosen before."""
        check_names("setting", changes, type(self))
        if any(changes.get(name) for name in _COMPILERS):
            changes = dict.fromkeys(_COMPILERS, False) | changes
        if str(changes.get("torchcompile", True)).lower() in ("false", "none"):
            changes.setdefault("torchcompile_mode", None)
        if str(changes.get("precision")).lower() == "tf32":
            changes.setdefault("tf32", True)
        return dataclasses.replace(self, **changes)

    def changes(self) -> dict[str, Any]:
        """The fields that differ from the defaults."""
        values = {field.name: (getattr(self, field.name), field.default) for field in dataclasses.fields(self)}
        return {name: value for name, (value, default) in values.items() if value != default and name != "tuned_on"}

    def hardware_warning(self, hardware: str) -> str | None:
        if self.tuned_on in (None, hardware):
            return None
        return f"These settings were tuned on {self.tuned_on}, and this is {hardware}. Run stepwatch tune again here."

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file whose keys are the fields' names."""
        return cls().replace(**read_settings_file(path))


def read_settings_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings that it names, checked."""
    try:
        table = tomllib.loads(read_text(path, "settings file"))
    except tomllib.TOMLDecodeError as error:
        example = 'precision = "amp_bfloat16" or channels_last = true'
        raise UsageError(f"{path} is not valid TOML: {error}. Its lines look like {example}.") from None
    fields = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(fields) < len(table):
        raise UsageError(f"{path} gives one setting twice, in two spellings. Keep one.")
    check_version(fields.pop("format_version", 1), FORMAT_VERSION, path)
    try:
        Settings().replace(**fields)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return fields
