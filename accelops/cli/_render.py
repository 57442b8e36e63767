"""A document as plain text, Markdown or one HTML page. Whatever its cells hold stays text in each."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ._terminal import table_lines


class Cell(NamedTuple):
    text: str
    kind: str = ""  # a status; or "share" or "bar", which have a value
    value: float = 0.0


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int
    groups: Sequence[str] = ()  # a header above the header, for a page


class Notes(NamedTuple):
    title: str
    rows: Sequence[str]


class Document(NamedTuple):
    verdict: Cell
    sections: Sequence[Table | Notes]


def printable(text: str) -> str:
    """On one line, with control characters spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in re.sub(r"\n\s*", " ", text))


def _sections(document: Document) -> Iterator[Table | Notes]:
    return (section for section in document.sections if section.rows)


def text(document: Document) -> str:
    lines = []
    for section in _sections(document):
        lines += [section.title, ""]
        if isinstance(section, Notes):
            lines += [f"- {printable(row)}" for row in section.rows]
        else:
            rows = [[printable(cell.text) for cell in row] for row in section.rows]
            lines += table_lines(list(map(printable, section.header)), rows, section.text_columns)
        lines.append("")
    return "\n".join([*lines, document.verdict.text])


def markdown(document: Document) -> str:
    def escaped(text: str) -> str:
        """Only a code span keeps GitHub from making links and mentions of it."""
        text = printable(text)
        if re.fullmatch(r"-|[A-Za-z0-9]([A-Za-z0-9 ,/()+-]|(?<=\w)_(?=[A-Za-z0-9])|(?<=\d)[.:](?=\d))*|", text):
            return text
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence} {text} {fence}"

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(escaped(cell).replace('|', chr(92) + '|') for cell in cells)} |"

    lines = ["# accelops report", "", f"**{document.verdict.text}**"]
    for section in _sections(document):
        lines += ["", f"## {section.title}", ""]
        if isinstance(section, Notes):
            lines += [f"- {escaped(row)}" for row in section.rows]
        else:
            rule = "| --- " * section.text_columns + "| ---: " * (len(section.header) - section.text_columns) + "|"
            lines += [line(section.header), rule, *(line([cell.text for cell in row]) for row in section.rows)]
    return "\n".join(lines)


_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>accelops report</title>
<style>
body { font: 14px/1.4 system-ui, sans-serif; margin: 2em; color: #1b1f24; background: #fff }
h2 { font-size: 1.1em; margin: 2em 0 .5em }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .55em; border: 1px solid #dde1e6; text-align: right; white-space: nowrap }
th { background: #f3f5f7 } th[colspan] { text-align: center } .text, .bar { text-align: left }
li { margin: .3em 0; overflow-wrap: anywhere }
p { display: inline-block; margin: 0; padding: .5em 1em; font-weight: 600 }
.pass { background: #d5efd9 } .skip { background: #eee; color: #555 } .error { background: #ffd98a }
.mismatch { background: #b3261e; color: #fff; font-weight: 600 }
.bar span { display: inline-block; height: .9em; margin-right: .5em; background: #2f6fb3 }
.bar .slower { background: #b3261e }
</style>
<h1>accelops report</h1>"""


def page(document: Document) -> str:
    lines = [_HEAD, f'<p class="{document.verdict.kind}">{_escaped(document.verdict.text)}</p>']
    for section in _sections(document):
        lines.append(f"<h2>{_escaped(section.title)}</h2>")
        if isinstance(section, Notes):
            lines += ["<ul>", *(f"<li>{_escaped(row)}</li>" for row in section.rows), "</ul>"]
        else:
            lines += ["<div><table>", *(f"<tr>{''.join(row)}</tr>" for row in _rows(section)), "</table></div>"]
    return "\n".join([*lines, "</html>"])


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _rows(table: Table) -> Iterator[list[str]]:
    aligned = ["text" * (index < table.text_columns) for index in range(len(table.header))]
    if table.groups:
        yield [f'<th colspan="{len([*run])}">{_escaped(name)}</th>' for name, run in groupby(table.groups)]
    yield [f'<th class="{kind}">{_escaped(name)}</th>' for kind, name in zip(aligned, table.header, strict=True)]
    longest = max((cell.value for row in table.rows for cell in row if 1 < cell.value < math.inf), default=1)
    for row in table.rows:
        yield [_cell(cell._replace(kind=cell.kind or kind), longest) for kind, cell in zip(aligned, row, strict=True)]


def _cell(cell: Cell, longest: float) -> str:
    style = bar = ""
    if cell.kind == "share":  # from white to blue: no share up to 1 is a warning
        style = f' style="background: hsl(208 70% {98 - 30 * min(cell.value, 1):.0f}%)"'
    elif cell.kind == "bar":
        width = 18 * min(cell.value / longest, 1)
        bar = f'<span class="{"slower" * (cell.value < 1)}" style="width: {width:.2f}em"></span>'
    return f'<td class="{cell.kind}"{style}>{bar}{_escaped(cell.text)}</td>'
