"""What `watch` tells the probe in each process that it starts, through one environment variable."""

import msgspec

from stepwatch.records.errors import UsageError
from stepwatch.records.settings import LOADER_SETTINGS, Settings

VARIABLE = "STEPWATCH_PROBE"
ATTACHED = "attached"
"""An empty file in the run's folder, left by any process that imported torch."""
HOW_STEPS_ARE_FOUND = (
    "Steps are found by a torch.optim optimizer's step(). If the script updates its weights in another way, put"
    " `meter = stepwatch.Meter()` before its loop and `meter.step(batch)` after each update."
)
_INJECTABLE = {
    *("precision", "tf32", "channels_last", "torchcompile", "torchcompile_mode", "threads", "cudnn_benchmark"),
    *("optimizer_impl", "attention", "allocator", "flush_denormal", "onednn_linear", *LOADER_SETTINGS),
}


class ProbeOptions(msgspec.Struct, kw_only=True, frozen=True):
    folder: str
    trace_steps: int | None = None
    settings: Settings | None = None


def check_injectable(settings: Settings) -> None:
    """Refuse what only a step of our own could do."""
    for name, value in settings.changes().items():
        if name not in _INJECTABLE or (name == "precision" and value != "amp_bfloat16"):
            raise UsageError(
                f"{name} = {str(value).lower()} cannot be applied to a script from outside. Set it in the script."
            )
