"""Turning a command's arguments into a call of its function."""

import dataclasses
import typing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from stepwatch.cli.help import help_text
from stepwatch.records.errors import UsageError
from stepwatch.records.settings import Settings


def call_with(command: Callable[..., int], name: str, arguments: list[str], usage: str, **unparsed: Any) -> int:
    """Parse `arguments` by the command's signature and docstring, and call it; or print its help."""
    if "--help" in arguments or "-h" in arguments:
        print(help_text(command, f"Usage: stepwatch {name} {usage}"))
        return 0
    app = App(
        name=f"stepwatch {name}",
        default_command=command,
        help_flags=[],
        version_flags=[],
        default_parameter=Parameter(negative=()),
    )
    try:
        _, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise UsageError(str(error).strip()) from None
    return command(*bound.args, **bound.kwargs, **unparsed)


def flags_of(options: type, group: str) -> Any:
    """The annotation that gives a flag for each field of a dataclass. Each is None unless given; see `given`."""
    hints = typing.get_type_hints(options)
    fields = []
    for field in dataclasses.fields(options):
        if "help" in field.metadata:
            flag = Parameter(group=group, **field.metadata)
            fields.append((field.name, Annotated[hints[field.name] | None, flag], None))
    flags = dataclasses.make_dataclass(f"{options.__name__}Flags", fields, kw_only=True)
    flags.__module__ = __name__  # Python 3.11 says `types`, and cyclopts does not look into the standard library.
    return Annotated[flags | None, Parameter(name="*")]


def given(flags: Any) -> dict[str, Any]:
    return {} if flags is None else {name: value for name, value in vars(flags).items() if value is not None}


SettingsFlags = flags_of(Settings, "Settings (flags override --settings)")


def settings_from(file: Path | None, flags: Any) -> Settings:
    return (Settings() if file is None else Settings.load(file)).replace(**given(flags))


def spell_out_bare_flags(arguments: list[str]) -> list[str]:
    """Give `--torchcompile` its default backend when the next word is not one."""
    spelt = []
    for word, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        bare = word == "--torchcompile" and (following.startswith("-") or any(mark in following for mark in ":.*"))
        spelt.append("--torchcompile=inductor" if bare else word)
    return spelt


def script_start(arguments: list[str], take_a_value: Sequence[str], markers: Sequence[str]) -> int:
    """Where a script's command line begins, at its name or at a marker; the end if there is none."""
    for index, (before, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        if before not in take_a_value and (word in markers or (word.lower().endswith(".py") and "=" not in word)):
            return index
    return len(arguments)


def misplaced(script: Sequence[str], ours: Iterable[str]) -> list[str]:
    """For a script that has failed: a remark, if it was given what may have been meant for us."""
    flags = sorted({word.partition("=")[0] for word in script}.intersection(ours))
    return [f"The script was given {', '.join(flags)}. Stepwatch's options stand before its name."] if flags else []
