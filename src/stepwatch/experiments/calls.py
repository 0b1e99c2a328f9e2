"""What the Python calls behind the commands share."""

import dataclasses
import os
from typing import Any, TypeVar

from stepwatch.records.options import check_names
from stepwatch.records.settings import Settings
from stepwatch.records.workloads import WorkloadOptions

Options = TypeVar("Options")


def split_options(
    own: type[Options], settings: Settings | str | os.PathLike[str] | None, options: dict[str, Any]
) -> tuple[Options, WorkloadOptions, Settings]:
    """A call's keywords, which are its command's flags, sorted into their three kinds."""
    check_names("option", options, own, WorkloadOptions, Settings)

    def part(kind: Any) -> dict[str, Any]:
        return {field.name: options[field.name] for field in dataclasses.fields(kind) if field.name in options}

    if not isinstance(settings, Settings):
        settings = Settings() if settings is None else Settings.load(settings)
    return own(**part(own)), WorkloadOptions(**part(WorkloadOptions)), settings.replace(**part(Settings))
