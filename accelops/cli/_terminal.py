"""Progress on standard error, and tables on standard output."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    """One line that rewrites itself on a terminal; about twenty lines in a log."""
    live = sys.stderr.isatty()
    for index, item in enumerate(items):
        line = f"[{index + 1}/{len(items)}] {label(item)}"
        if live:
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        elif index % max(len(items) // 20, 1) == 0:
            print(line, file=sys.stderr, flush=True)
        yield item
    if live:
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int) -> None:
    """With no rows there is no table."""
    if rows:
        print("", *table_lines(header, rows, text_columns), sep="\n")


def table_lines(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int) -> Iterator[str]:
    """The first `text_columns` are aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        aligned = (f"{cell:{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(row))
        yield "  ".join(aligned).rstrip()
