"""Blocks as HTML: a page that needs no network and runs no script, or a part for a notebook.

A chart's shapes are SVG that stretches, and its words are HTML beside it, so that they keep their size on a phone.
"""

import base64
import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from stepwatch.records.formatting import percent, printable
from stepwatch.views.document import (
    Chart,
    Code,
    DocumentBlock,
    Estimates,
    FindingBlock,
    Headline,
    Listing,
    Picture,
    Plot,
    Section,
    Series,
    Shares,
    Table,
)

_COLOURS = 8
_MOST_UNSCROLLED_ROWS = 32
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""


def as_page(blocks: Sequence[DocumentBlock], title: str) -> str:
    body = f'<body style="max-width:960px;margin:0 auto;padding:24px 16px">\n{as_html(blocks)}\n</body>'
    return f"{_HEAD}<title>{escape(printable(title))}</title>\n{body}\n</html>\n"


def as_html(blocks: Sequence[DocumentBlock]) -> str:
    style = files(__package__).joinpath("page.css").read_text()
    body = "\n".join(map(_html, filter(None, blocks)))
    return printable(f'<style>{style}</style><div class="stepwatch">\n{body}\n</div>')


def _html(block: DocumentBlock) -> str:
    if isinstance(block, Section):
        return f"<h2>{escape(block.text)}</h2>"
    if isinstance(block, Headline):
        return f'<p class="answer">{escape(block.text)}</p>'
    if isinstance(block, FindingBlock):
        return _verdict(block)
    if isinstance(block, Code) and block.language == "diff":
        kinds = {"+": "added", "-": "removed"}
        lines = [
            f'<span class="{"place" if line[:3] in ("+++", "---") else kinds.get(line[:1], "place")}">'
            f"{escape(line)}</span>"
            for line in block.text.splitlines()
        ]
        return f'<pre class="diff">{"".join(lines)}</pre>'
    if isinstance(block, Code):
        return f"<pre>{escape(block.text.rstrip())}</pre>"
    if isinstance(block, Table):
        titles, *rows = block.rows
        lines = [_row(titles, "th", block) if any(titles) else "", *(_row(row, "td", block) for row in rows)]
        kind = "table long" if len(rows) > _MOST_UNSCROLLED_ROWS else "table"
        return f'<div class="{kind}"><table>{"".join(lines)}</table></div>'
    if isinstance(block, Chart):
        return _chart(block)
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in block)}</ul>"


def _verdict(block: FindingBlock) -> str:
    parts = {
        "Evidence": escape(block.evidence),
        "Next step": escape(block.next_step) + (_html(Code(block.edit)) if block.edit else ""),
        "Setting": block.setting and f"<code>{escape(block.setting)}</code>",
    }
    rows = "".join(f"<dt>{name}</dt><dd>{content}</dd>" for name, content in parts.items() if content)
    heading = f'<h3>{escape(block.verdict)}</h3><p class="facts">{escape(block.facts)}</p>'
    return f'<section class="finding">{heading}<dl>{rows}</dl></section>'


def _row(cells: Sequence[str], tag: str, table: Table) -> str:
    # Text that was set in columns with spaces needs the terminal's font.
    kinds = ["left columns" if "  " in cell.strip() else "left" for cell in cells]
    openings = [f'<{tag} class="{kind}">' if n in table.left else f"<{tag}>" for n, kind in enumerate(kinds)]
    inside = "".join(f"{start}{escape(cell)}</{tag}>" for start, cell in zip(openings, cells, strict=True))
    return f"<tr>{inside}</tr>"


class _Axis:
    def __init__(
        self, values: Iterable[float], *, log: bool = False, from_zero: bool = False, pad: float = 0.04
    ) -> None:
        self._log = log
        scaled = [self._scaled(value) for value in values]
        low, high = min(scaled), max(scaled)
        starts_at_zero = from_zero and not log and low >= 0
        low = 0 if starts_at_zero else low
        room = (high - low) * pad if high > low else abs(high) / 10 or 1
        self._low, self._high = low - (0 if starts_at_zero else room), high + room

    def at(self, value: float) -> float:
        """The place of a value on the axis, from 0 to 100."""
        return round(100 * (self._scaled(value) - self._low) / (self._high - self._low), 2)

    def ticks(self, unit: float = 1, most: int = 5) -> list[float]:
        low, high = self._low, self._high
        if self._log and high - low > 1:
            for digits in ((1, 2, 5), (1, 3), (1,)):
                found = [digit * 10.0**power for power in range(math.floor(low), math.ceil(high)) for digit in digits]
                if len(found := [tick for tick in found if 0 <= self.at(tick) <= 100]) <= most:
                    break
            return found[:: math.ceil(len(found) / most)]
        low, high = (10**low, 10**high) if self._log else (low, high)
        rough = (high - low) / unit / most
        power = 10.0 ** math.floor(math.log10(rough))
        step = unit * power * next(digit for digit in (1, 2, 5, 10) if digit * power >= rough)
        return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]

    def _scaled(self, value: float) -> float:
        return math.log10(max(value, 1e-12)) if self._log else value


def _chart(chart: Chart) -> str:
    if isinstance(chart, Picture):
        source = f"data:{chart.media_type};base64,{base64.b64encode(chart.content).decode()}"
        body = f'<img alt="{escape(chart.title)}" src="{source}">'
    elif isinstance(chart, Plot):
        body = _plot(chart)
    elif isinstance(chart, Listing):
        body = _listing(chart)
    else:
        body = _shares(chart) if isinstance(chart, Shares) else _estimates(chart)
    opening = '<figure class="small">' if isinstance(chart, Plot) and chart.is_small else "<figure>"
    return f"{opening}<figcaption>{escape(chart.title)}</figcaption>{body}</figure>" if body else ""


def _plot(plot: Plot) -> str:
    points = [point for series in plot.series for point in series.points]
    if not points:
        return ""
    x = _Axis((across for across, _ in points), log=plot.log_x, pad=0.02)
    extremes = [end for _, *ends in plot.range_of for end in ends]
    y = _Axis([*(up for _, up in points), *extremes], log=plot.log_y, from_zero=plot.from_zero)
    shapes = [f'<path class="grid" d="M0 {100 - y.at(tick):g}H100"/>' for tick in y.ticks(plot.y_unit)]
    keys = []
    if plot.warm_up_until:
        shapes.append(f'<rect class="band" width="{min(100, max(0.4, x.at(plot.warm_up_until))):g}" height="100"/>')
        keys.append(("band", "warm-up"))
    if plot.range_of:
        strokes = "".join(f"M{x.at(at):g} {100 - y.at(low):g}V{100 - y.at(high):g}" for at, low, high in plot.range_of)
        shapes.append(f'<path class="range c0" d="{strokes}"/>')
        keys.append(("range c0", "fastest to slowest"))
    for number, series in enumerate(plot.series):
        colour = "alarm" if series.is_alarm else f"c{(number if series.colour is None else series.colour) % _COLOURS}"
        shapes.append(_series(series, colour, x, y))
        keys += [(colour, series.name)] if series.name and series.points else []
    labels = [
        f'<span class="y" style="bottom:{y.at(tick):g}%">{escape(plot.spell_y(tick))}</span>'
        for tick in y.ticks(plot.y_unit)
    ]
    labels += [
        f'<span class="x" style="left:{x.at(tick):g}%">{escape(plot.spell_x(tick))}</span>'
        for tick in x.ticks(plot.x_unit, 4)
    ]
    svg = _svg(100, "".join(shapes), f'role="img" aria-label="{escape(plot.title)}"')
    legend = _legend(keys) if len(keys) > 1 else ""
    return f'{legend}<div class="plot">{svg}{"".join(labels)}</div><div class="name">{escape(plot.x_name)}</div>'


def _svg(height: int, shapes: str, attributes: str = 'aria-hidden="true"') -> str:
    return f'<svg {attributes} viewBox="0 0 100 {height}" preserveAspectRatio="none">{shapes}</svg>'


def _series(series: Series, colour: str, x: _Axis, y: _Axis) -> str:
    places = [f"{x.at(across):g} {100 - y.at(up):g}" for across, up in series.points]
    line = "" if series.as_dots or not places else f'<path class="line {colour}" d="M{"L".join(places)}"/>'
    if not (series.as_dots or series.labels or len(places) == 1):
        return line
    titles = [f"<title>{escape(label)}</title>" for label in series.labels] or [""] * len(places)
    kind = "speck" if len(places) > 100 else "dot"
    return line + "".join(
        f'<path class="{kind} {colour}" d="M{at}h0">{title}</path>' for at, title in zip(places, titles, strict=True)
    )


def _shares(chart: Shares) -> str:
    names = list(dict.fromkeys(name for _, parts in chart.rows for name in parts))
    longest = max((sum(value or 0 for value in parts.values()) for _, parts in chart.rows), default=0)
    if not longest:
        return ""
    rows = []
    for label, parts in chart.rows:
        pieces = [
            f'<span class="c{names.index(name)}" style="width:{100 * value / longest:.2f}%" '
            f'title="{escape(name)} {chart.spell(value)}">{chart.spell(value) if value > longest / 8 else ""}</span>'
            for name, value in parts.items()
            if value
        ]
        rows.append(f'<div>{escape(label)}</div><div class="bar">{"".join(pieces)}</div>')
    keys = [
        (f"c{number}", name) for number, name in enumerate(names) if any(parts.get(name) for _, parts in chart.rows)
    ]
    needs_legend = len(names) > 1 and names != [label.lower() for label, _ in chart.rows]
    return f'{_legend(keys) if needs_legend else ""}<div class="rows">{"".join(rows)}</div>'


def _estimates(chart: Estimates) -> str:
    band = (chart.reference / (1 + chart.margin), chart.reference * (1 + chart.margin))
    ends = [end for row in chart.rows for end in (row.value, row.low, row.high) if end is not None]
    if not ends:
        return ""
    x = _Axis([*ends, *band], log=chart.reference > 0)
    rows = []
    for row in chart.rows:
        shapes = f'<rect class="band" x="{x.at(band[0]):g}" width="{x.at(band[1]) - x.at(band[0]):g}" height="2"/>'
        shapes += f'<path class="rule" d="M{x.at(chart.reference):g} 0V2"/>'
        if row.low is not None and row.high is not None:
            shapes += f'<path class="span c0" d="M{x.at(row.low):g} 1H{x.at(row.high):g}"/>'
        shapes += f'<path class="dot c0" d="M{x.at(row.value):g} 1h0"/>'
        svg = _svg(2, shapes)
        rows.append(f'<div>{escape(row.label)}</div>{svg}<div class="figure">{escape(row.text)}</div>')
    spell = "{:g}×".format if chart.reference else "{:,g}".format
    ticks = (f'<span style="left:{x.at(tick):g}%">{spell(round(tick, 6))}</span>' for tick in x.ticks(most=4))
    rows.append(f'<div></div><div class="axis">{"".join(ticks)}</div>')
    return f'<div class="rows estimates">{"".join(rows)}</div>'


def _listing(listing: Listing) -> str:
    titles = '<th>Own</th><th>With calls</th><th>Line</th><th class="left">Code, without strings and comments</th>'
    rows, before = [f"<tr>{titles}</tr>"], None
    for number, code, own, total in listing.lines:
        if not (code.strip() or total):  # Most are where a comment was.
            before = number if before == number - 1 else before
            continue
        gap = ' class="gap"' if before not in (None, number - 1) else ""
        bar = f' class="timed" style="--own:{100 * own:.1f}%;--total:{100 * total:.1f}%"' if total else ""
        shares = f"<td>{percent(own) if own else ''}</td><td>{percent(total) if total > own + 1e-9 else ''}</td>"
        rows.append(f"<tr{gap}>{shares}<td>{number}</td><td{bar}>{escape(code.rstrip())}</td></tr>")
        before = number
    return f'<div class="table listing"><table>{"".join(rows)}</table></div>'


def _legend(keys: Sequence[tuple[str, str]]) -> str:
    entries = "".join(f'<span><i class="{colour}"></i>{escape(name)}</span>' for colour, name in keys[: 2 * _COLOURS])
    return f'<div class="legend">{entries}</div>'
