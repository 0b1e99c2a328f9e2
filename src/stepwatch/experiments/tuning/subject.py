"""What is tuned: a workload, or a plain script."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch.experiments.checks import libraries_to_preload, modules_to_preload
from stepwatch.experiments.rounds import Entrant
from stepwatch.monitor.launch import command_for
from stepwatch.monitor.options import check_injectable
from stepwatch.records.compare import Checkout
from stepwatch.records.errors import UsageError
from stepwatch.records.options import flag_name
from stepwatch.records.secrets import without_secrets
from stepwatch.records.settings import Settings
from stepwatch.records.trials import Script, TrialOrder
from stepwatch.records.tune import TuneOptions
from stepwatch.records.workloads import WorkloadName, WorkloadOptions, name_workload


@dataclass(frozen=True)
class Subject:
    entrant: Entrant
    preload: list[str]


def workload_subject(
    workload: str | Callable[..., Any], options: TuneOptions, shaping: WorkloadOptions, settings: Settings
) -> Subject:
    name = name_workload(workload)
    shaping.check_apply_to([name])
    order = TrialOrder(name=name, options=shaping, settings=settings, mode=options.bench, batch_size=options.batch_size)
    return Subject(Entrant(str(name), order, Checkout(root=Path.cwd().resolve())), modules_to_preload([name]))


def script_subject(
    words: Sequence[str], options: TuneOptions, shaping: WorkloadOptions, settings: Settings, scratch: str
) -> Subject:
    if words[0] == "--" and not (words[1:] and words[1].endswith(".py")):
        raise UsageError("tune runs a script in one process, not through a launcher. Write: stepwatch tune train.py")
    words = command_for(list(words))[1:]
    unusable = [
        *sorted(shaping.given()),
        *["batch_size"] * bool(options.batch_size),
        *["change_batch"] * options.change_batch,
    ]
    if unusable or options.bench != "train":
        flag = flag_name(unusable[0]) if unusable else "--bench inference"
        raise UsageError(f"{flag} does not apply to a script, which builds its own model and batches. Leave it out.")
    check_injectable(settings)
    name = WorkloadName("script", " ".join(without_secrets(list(words))))
    order = TrialOrder(
        name=name,
        options=shaping,
        settings=settings,
        mode="train",
        batch_size=None,
        script=Script(words=tuple(words), scratch=scratch),
    )
    return Subject(Entrant(name.target, order, Checkout(root=Path.cwd().resolve())), _preload_for(Path(words[0])))


def _preload_for(script: Path) -> list[str]:
    """torch is imported beforehand only if nothing that the script does first could change how it starts."""
    with suppress(OSError):
        source = script.read_bytes()
        first = re.search(rb"^(?:from|import) (?:torch|timm|transformers)", source, re.MULTILINE)
        before = source[: first.start()] if first else b"environ"
        imported = {name.decode() for name in re.findall(rb"^(?:from|import) (\w+)", before, re.MULTILINE)}
        if imported <= {*sys.stdlib_module_names, "numpy"} and not re.search(rb"environ|putenv|sys\.path", source):
            return [
                "stepwatch.worker.script",
                "stepwatch.worker.script_trial",
                "torch._dynamo",
                *libraries_to_preload(source),
            ]
    return ["stepwatch.worker.script"]
