"""Progress on standard error, and tables on standard output."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from .._fleet.render import table_lines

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
