"""The flags that shape a workload, for every command that builds one."""

import re
from typing import Annotated, Any

from cyclopts import Parameter

from stepwatch.cli.parsing import flags_of, given, spell_out_bare_flags
from stepwatch.records.workloads import WorkloadOptions, parse_model_kwargs

WorkloadFlags = flags_of(WorkloadOptions, "Workload")
ModelKwargs = Annotated[
    list[str] | None,
    Parameter(group="Workload", help="key=value ... for the model's constructor, or for your function."),
]

_NUMBER = r"[-+]?[\d.][\d.eE+-]*"
# Flags that take several words, and what such a word looks like; the first other word ends the list.
_LISTS = {
    "--model-kwargs": r"[^-=][^=]*=.*",
    **dict.fromkeys(["-b", "--batch-size", "--input-size", "--opt-betas"], _NUMBER),
}


def options_from(flags: Any, model_kwargs: list[str] | None) -> WorkloadOptions:
    return WorkloadOptions(**given(flags), model_kwargs=parse_model_kwargs(model_kwargs or ()))


def spell_out(arguments: list[str]) -> list[str]:
    """Repeat a flag before each of its values, so that a workload's name can follow them: `-b 8 16 resnet18`."""
    spelt: list[str] = []
    flag = None
    for word in spell_out_bare_flags(arguments):
        if flag and spelt[-1] == flag and not word.startswith("--"):
            spelt.pop()
            listed = flag != "--model-kwargs" and re.fullmatch(f"{_NUMBER}(,{_NUMBER})+", word)
            spelt += [f"{flag}={value}" for value in (word.split(",") if listed else [word])]
        elif flag and re.fullmatch(_LISTS[flag], word, re.DOTALL):
            spelt.append(f"{flag}={word}")
        else:
            flag = "--batch-size" if word == "-b" else word if word in _LISTS else None
            spelt.append(flag or word)
    return spelt
