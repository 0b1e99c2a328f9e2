"""A file of workload names, as an editor or a spreadsheet saves it."""

import csv
import re
from pathlib import Path

from stepwatch.records.errors import UsageError
from stepwatch.records.files import read_text

MAX_NAMES = 100_000
_HEADINGS = re.compile(r"(model|workload)s?([ _]?names?)?:?|names?", re.IGNORECASE)


def read_model_list(path: Path) -> list[str]:
    """One name a line, less comments and titles. In a table with a `model` heading, that column."""
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in read_text(path, "model list").split("\n")]
    lines = [line for line in lines if line and not line.lower().startswith("sep=")]
    if len(lines) > MAX_NAMES:
        raise UsageError(f"The model list {path} is over the limit of {MAX_NAMES:,} lines. Split it.")
    try:
        rows = [row for row in map(_cells, lines) if any(row)]
    except csv.Error as error:
        raise UsageError(f"The model list {path} cannot be read: {error}. Write one name a line.") from None
    heading = next(
        ((y, x) for y, row in enumerate(rows) for x, cell in enumerate(row) if _HEADINGS.fullmatch(cell)), None
    )
    if heading is not None and all(_is_title(row) for row in rows[: heading[0]]):
        names = [row[heading[1]] for row in rows[heading[0] + 1 :] if len(row) > heading[1]]
    else:
        while rows and _is_title(rows[0]):
            del rows[0]
        names = [cell for row in rows for cell in row]
    names = [name for name in names if name and not name.startswith("#") and not _HEADINGS.fullmatch(name)]
    if not names:
        raise UsageError(f"The model list {path} names no model. Write one name a line.")
    return names


def _cells(line: str) -> list[str]:
    separator = next((mark for mark in "\t;" if mark in line), ",")
    return [cell.strip().strip("'\"\u200b") for cell in next(csv.reader([line], delimiter=separator))]


def _is_title(row: list[str]) -> bool:
    """Prose, which no name is: it has a space, and its first word is not a model's name or a path."""
    words = next(cell for cell in row if cell).split()
    return len(words) > 1 and not re.search(r"[\d_*/\\]|:\S", words[0]) and ".py:" not in words[-1]
