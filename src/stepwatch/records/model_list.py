"""A file of workload names, as an editor or a spreadsheet saves it."""

import csv
import re
from itertools import dropwhile
from pathlib import Path

from stepwatch.records.errors import UsageError
from stepwatch.records.files import read_text

MAX_NAMES = 100_000
_HEADINGS = re.compile(r"(model|workload)s?([ _]?names?)?:?|names?", re.IGNORECASE)


def read_model_list(path: Path) -> list[str]:
    """One name a line, less comments and titles. In a table with a `model` heading, that column."""
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in read_text(path, "model list").split("\n")]
    lines = [line for line in lines if line and not line.lower().startswith(("sep=", "```"))]
    if len(lines) > MAX_NAMES:
        raise UsageError(f"The model list {path} is over the limit of {MAX_NAMES:,} lines. Split it.")
    try:
        names = _model_column(lines)
        if names is None:
            rows = dropwhile(_is_title, filter(any, (_rows([line])[0] for line in lines)))
            names = [cell for row in rows for cell in row]
    except csv.Error as error:
        raise UsageError(f"The model list {path} cannot be read: {error}. Write one name a line.") from None
    names = [name for name in names if name and not name.startswith("#") and not _HEADINGS.fullmatch(name)]
    if not names:
        raise UsageError(f"The model list {path} names no model. Write one name a line.")
    return names


def _model_column(lines: list[str]) -> list[str] | None:
    """None unless this is a table. A lone heading may also stand between two parts of a plain list."""
    for number, line in enumerate(lines):
        [row] = _rows([line])
        column = next((at for at, cell in enumerate(row) if _HEADINGS.fullmatch(cell)), None)
        if column is not None and len(row) > 1:
            return [row[column] for row in _rows(lines[number:]) if len(row) > column]
        if column is not None and all(_is_title(each) for each in _rows(lines[:number]) if any(each)):
            return [_rows([each])[0][0] for each in lines[number:]]
    return None


def _rows(lines: list[str]) -> list[list[str]]:
    """The first line says what separates the cells."""
    separator = next((mark for mark in "\t;" if lines and mark in lines[0]), ",")
    return [[cell.strip().strip("'\"\u200b") for cell in row] for row in csv.reader(lines, delimiter=separator)]


def _is_title(row: list[str]) -> bool:
    """Prose, which no name is: it has a space, and its first word is not a model's name or a path."""
    words = next(cell for cell in row if cell).split()
    return len(words) > 1 and not re.search(r"[\d_*/\\]|:\S", words[0]) and ".py:" not in words[-1]
