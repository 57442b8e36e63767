"""A benchmark's report, as tables for the terminal."""

from collections.abc import Iterator, Sequence

from .._fleet.record import Record
from ._terminal import print_table


def print_tables(report: Record) -> None:
    key = "row", "dtype", "layout"
    header = *key, "pass", "kernel", "ms", "peak MiB", "ATen calls", "our speed-up", "of the limit"
    print_table(header, [line for record in report["results"] for line in _contenders(record)], text_columns=5)

    means = "family", "dtype", "layout", "pass", "rows"
    lines = [[*_cells(record, means), f"{record['ratio']:.2f}x"] for record in report["means"]]
    print_table((*means, "mean speed-up over eager"), lines, text_columns=4)

    lines = [
        [*_cells(r, ("row", "dtype", "peer")), *_times(r, ("seconds", "peer_seconds"), 1e3), f"{r['ratio']:.2f}x"]
        for r in report["steps"]
    ]
    print_table(("step", "dtype", "peer", "ms", "peer's ms", "our speed-up"), lines, text_columns=3)

    lines = [
        [r["op"], *_times(r, ("seconds", "conv2d_seconds"), 1e6), f"{r['ratio']:.2f}x"] for r in report["overhead"]
    ]
    print_table(("tiny call", "us", "F.conv2d us", "ours over it"), lines, text_columns=1)

    growth = "operations", "time", "memory"
    lines = [[*_cells(r, (*key, "grown")), *(f"{r[name]:.1f}x" for name in growth)] for r in report["scaling"]]
    print_table((*key, "grown", *growth), lines, text_columns=4)


def _cells(record: Record, names: Sequence[str]) -> list[str]:
    return [record[name] for name in names]


def _times(record: Record, names: Sequence[str], unit: float) -> list[str]:
    return [f"{record[name] * unit:.2f}" for name in names]


def _contenders(record: Record) -> Iterator[list[str]]:
    key = _cells(record, ("row", "dtype", "layout", "pass"))
    for entry in record, *record["peers"]:
        if "error" in entry:
            print(f"{entry['name']} cannot run {' '.join(key)}: {entry['error']}")
            continue
        cost = f"{entry['seconds'] * 1e3:.2f}", f"{entry['peak_bytes'] / 2**20:.1f}", entry["aten_calls"]
        if entry is record:
            yield [*key, "accelops", *cost, "", f"{record['share_of_limit']:.0%}"]
        else:
            yield [*[""] * len(key), entry["name"], *cost, f"{entry['ratio']:.2f}x", ""]
