"""A document as plain text, Markdown or one HTML page. Whatever its cells hold stays text in each."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

_HOSTS_WIDTH = 40


class Cell(NamedTuple):
    text: str
    kind: str = ""  # This is a verdict or a status; "hosts" or "wrapped" for long text; or "share" or "bar".
    value: float = 0.0


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int
    groups: Sequence[str] = ()  # On a page, this is a header above the header.


class Note(NamedTuple):
    verdict: Cell
    subject: str
    text: str
    command: str = ""

    def __str__(self) -> str:
        start = " ".join(filter(None, [self.verdict.text, self.subject]))
        line = f"{start}: {self.text}" if start else self.text
        return f"{line}; repeat: {self.command}" if self.command else line


class Notes(NamedTuple):
    title: str
    rows: Sequence[Note]


class Document(NamedTuple):
    verdict: Cell
    sections: Sequence[Table | Notes]


def printable(text: str) -> str:
    """On one line, with control characters spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in re.sub(r"\n\s*", " ", text))


def _sections(document: Document) -> Iterator[Table | Notes]:
    return (section for section in document.sections if section.rows)


def table_lines(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int) -> Iterator[str]:
    """The first `text_columns` are aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        aligned = (f"{cell:{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(row))
        yield "  ".join(aligned).rstrip()


def text(document: Document) -> str:
    lines = []
    for section in _sections(document):
        lines += [section.title, ""]
        if isinstance(section, Notes):
            lines += [f"- {printable(str(row))}" for row in section.rows]
        else:
            rows = [line for row in section.rows for line in _wrapped(row)]
            lines += table_lines(list(map(printable, section.header)), rows, section.text_columns)
        lines.append("")
    return "\n".join([*lines, document.verdict.text])


def _wrapped(row: Sequence[Cell]) -> Iterator[tuple[str, ...]]:
    """A long list of hosts goes on in the lines below, so that it does not widen its whole column."""

    def lines(cell: Cell) -> list[str]:
        text = printable(cell.text)
        if cell.kind != "hosts" or len(text) <= _HOSTS_WIDTH:
            return [text]
        return [line.strip() for line in re.findall(rf".{{1,{_HOSTS_WIDTH}}}(?:,|$| (?=\())|[^,]+,?", text)]

    return zip_longest(*map(lines, row), fillvalue="")


def markdown(document: Document) -> str:
    def escaped(text: str) -> str:
        """Only a code span keeps GitHub from making links and mentions of it."""
        text = printable(text)
        if re.fullmatch(r"-|[A-Za-z0-9]([A-Za-z0-9 ,/()+-]|(?<=\w)_(?=[A-Za-z0-9])|(?<=\d)[.:](?=\d))*|", text):
            return text
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence} {text} {fence}"

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(escaped(cell).replace("|", r"\|") for cell in cells) + " |"

    lines = ["# accelops report", "", f"**{document.verdict.text}**"]
    for section in _sections(document):
        lines += ["", f"## {section.title}", ""]
        if isinstance(section, Notes):
            lines += [f"- {escaped(str(row))}" for row in section.rows]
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
body { font: 14px/1.4 system-ui, sans-serif; margin: min(2em, 3vw); color: #1b1f24; background: #fff }
h2 { font-size: 1.1em; margin: 2em 0 .5em }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .55em; border: 1px solid #dde1e6; text-align: right; white-space: nowrap }
th { background: #f3f5f7 } th[colspan] { text-align: center } .text, .bar { text-align: left }
.hosts, .wrapped { text-align: left; white-space: normal }
.hosts { min-width: min(22em, 40vw); max-width: 30em } .wrapped { min-width: 11em } .unbroken { white-space: nowrap }
strong { display: block }
ul { margin: 0; padding: 0; max-width: 90em }
li { display: flex; gap: .2em .7em; align-items: baseline; margin: .45em 0; overflow-wrap: anywhere }
li b { flex: 0 0 7em; padding: .1em 0; font-size: .85em; text-align: center }
code { display: block; color: #57606a; font-size: .9em }
@media (max-width: 40em) { li { display: block } li b:not(:empty) { padding: .1em .5em } }
p { display: inline-block; margin: 0; padding: .5em 1em; font-weight: 600 }
.pass { background: #d5efd9 } .skip, .unchecked { background: #eee; color: #555 } .error { background: #ffbe6b }
.missing { background: #454c54; color: #fff } .short, .slow { background: #fff1a8 }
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
            lines += ["<ul>", *map(_note, section.rows), "</ul>"]
        else:
            lines += ["<div><table>", *(f"<tr>{''.join(row)}</tr>" for row in _rows(section)), "</table></div>"]
    return "\n".join([*lines, "</html>"])


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _note(note: Note) -> str:
    verdict = f'<b class="{note.verdict.kind}">{_escaped(note.verdict.text)}</b>'
    subject = f"<strong>{_hosts(note.subject)}</strong>" if note.subject else ""
    command = f"<code>{_escaped(note.command)}</code>" if note.command else ""
    return f"<li>{verdict}<span>{subject}{_escaped(note.text)}{command}</span></li>"


def _rows(table: Table) -> Iterator[list[str]]:
    aligned = ["text" if index < table.text_columns else "" for index in range(len(table.header))]
    if table.groups:
        yield [f'<th colspan="{len([*run])}">{_escaped(name)}</th>' for name, run in groupby(table.groups)]
    yield [f'<th class="{kind}">{_escaped(name)}</th>' for kind, name in zip(aligned, table.header, strict=True)]
    longest = max((cell.value for row in table.rows for cell in row if 1 < cell.value < math.inf), default=1)
    for row in table.rows:
        yield [_cell(cell, alignment, longest) for alignment, cell in zip(aligned, row, strict=True)]


def _cell(cell: Cell, alignment: str, longest: float) -> str:
    style = bar = ""
    if cell.kind == "share":  # It goes from white to blue, since no share up to 1 is a warning.
        style = f' style="background: hsl(208 70% {98 - 30 * min(cell.value, 1):.0f}%)"'
    elif cell.kind == "bar":
        width = 18 * min(cell.value / longest, 1)
        bar = f'<span class="{"slower" if cell.value < 1 else ""}" style="width: {width:.2f}em"></span>'
    if cell.kind == "hosts":
        return f'<td class="{"hosts" if "," in cell.text else "text"}">{_hosts(cell.text)}</td>'
    return f'<td class="{cell.kind} {alignment}"{style}>{bar}{_escaped(cell.text)}</td>'


def _hosts(text: str) -> str:
    """A line may break after a comma or before the count, but not at a range's dash."""
    parts = (f'<span class="unbroken">{part}</span>' for part in _escaped(text).split(","))
    return ",<wbr>".join(parts).replace(" (", '</span> <span class="unbroken">(')
