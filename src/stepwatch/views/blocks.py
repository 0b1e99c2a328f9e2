"""A result as paragraphs and tables, which can be set as plain text or as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stepwatch.views.text import aligned, printable


@dataclass(frozen=True)
class Headline:
    text: str


@dataclass(frozen=True)
class Table:
    rows: Sequence[Sequence[str]]
    """The first holds the titles."""
    left: Sequence[int] = (0,)


@dataclass(frozen=True)
class Code:
    text: str


Block = Headline | Table | Code | Sequence[str]
"""A sequence is of remarks, one a line."""


def as_text(blocks: Sequence[Block]) -> str:
    def lines(block: Block) -> Sequence[str]:
        if isinstance(block, Table):
            return aligned([[" ".join(cell.splitlines()) for cell in row] for row in block.rows], block.left)
        return [block.text.rstrip()] if isinstance(block, Headline | Code) else block

    return printable("\n\n".join("\n".join(lines(block)) for block in blocks if block))


def as_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(_markdown(block) for block in blocks if block) + "\n"


def _markdown(block: Block) -> str:
    if isinstance(block, Headline):
        return f"**{_escaped(block.text)}**"
    if isinstance(block, Code):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
        return f"{fence}\n{printable(block.text).rstrip()}\n{fence}"
    if isinstance(block, Table):
        rows = [[_escaped(cell) for cell in row] for row in block.rows]
        rule = [":--" if column in block.left else "--:" for column in range(len(rows[0]))]
        return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))
    return "\n".join(f"- {_escaped(line)}" for line in block)


def _escaped(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]<>|~#&$!]|^[-+]|(?<=:)/(?=/)", r"\\\g<0>", printable(" ".join(text.split())))
    return text.replace("@", "@&#8203;")  # Or a forge would notify whoever has that name.
