"""Dataclasses of options, declared once: a field, its flag and its key in a file share one name."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stepwatch.records.errors import UsageError, choose, did_you_mean


def option(default: Any, help: str, **flag: Any) -> Any:
    """A field with a flag. `flag` holds further arguments for cyclopts' Parameter."""
    return dataclasses.field(default=default, metadata={"help": help, **flag})


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def check_names(what: str, names: Any, *options: type) -> None:
    known = [field.name for kind in options for field in dataclasses.fields(kind)]
    for name in names:
        if name not in known:
            raise UsageError(f"Unknown {what} {name!r}.{did_you_mean(name, known)}")


def check_number(
    name: str, value: Any, *, whole: bool = False, low: float = 0, above: bool = False, high: float = math.inf
) -> None:
    """Refuse anything but None or a finite number from `low` (or just `above` it) to `high`."""
    if value is None:
        return
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and (value > low if above else value >= low) and value <= high and value != math.inf):
        wanted = f"{'a whole' if whole else 'a'} number {'above' if above else 'of at least'} {low:g}"
        limit = "" if high == math.inf else f" and at most {high:,}"
        raise UsageError(f"{name} must be {wanted}{limit}, not {value!r}.")


def choose_mode(spelling: object, known: Iterable[str] = ("train", "inference")) -> str:
    return choose("--bench", "inference" if str(spelling).lower() == "infer" else spelling, known)


def outputs_of(options: Any) -> dict[str, Path]:
    """The files and folders that were named, by field."""
    names = (field.name for field in dataclasses.fields(options) if field.type == Path | None)
    return {name: Path(getattr(options, name)).expanduser() for name in names if getattr(options, name)}


def normalise(options: Any, **values: Any) -> None:
    """Put these values, and every path, into frozen options in their one form. Two outputs must not be one file."""
    outputs, taken = outputs_of(options), dict[Path, str]()
    for name, path in outputs.items():
        if (other := taken.setdefault(path.resolve(), name)) != name:
            raise UsageError(f"{flag_name(other)} and {flag_name(name)} name the same file. Give each its own.")
    for name, value in (outputs | values).items():
        object.__setattr__(options, name, value)
