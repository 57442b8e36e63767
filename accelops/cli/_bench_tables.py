"""A benchmark's report, as tables for the terminal."""

from collections.abc import Iterator, Sequence
from textwrap import shorten

from .._benchmark.costs import PASS_BYTES, SECTOR_BYTES
from .._fleet.record import Record
from ._terminal import print_table

_KERNEL_COLUMNS = 60


def print_tables(report: Record) -> None:
    key = "row", "dtype", "layout"
    header: Sequence[str] = *key, "pass", "kernel", "ms", "peak MiB", "ATen calls", "our speed-up", "of the limit"
    print_table(header, [line for record in report["results"] for line in _contenders(record)], text_columns=5)

    lines = [line for record in report["results"] for line in _choices(record)]
    header = "op", *key, "pass", "choice", "usually", "ms", "flipped ms", "flipped over usual"
    print_table(header, lines, text_columns=7)

    means = "family", "dtype", "layout", "pass", "rows"
    lines = [[*_cells(record, means), f"{record['ratio']:.2f}x"] for record in report["means"]]
    print_table((*means, "mean speed-up over eager"), lines, text_columns=4)

    lines = [
        [*_cells(r, ("row", "dtype", "peer")), *_times(r, ("seconds", "peer_seconds"), 1e3), f"{r['ratio']:.2f}x"]
        for r in report["steps"]
    ]
    print_table(("step", "dtype", "peer", "ms", "peer's ms", "our speed-up"), lines, text_columns=3)

    lines = []
    for r in report["overhead"]:
        for name, prefix in ("call", ""), ("training step", "step_"):
            if f"{prefix}ratio" in r:
                times = _times(r, (f"{prefix}seconds", f"conv2d_{prefix}seconds"), 1e6)
                lines.append([r["op"], name, *times, f"{r[f'{prefix}ratio']:.2f}x"])
    print_table(("operator", "tiny", "us", "F.conv2d us", "ours over it"), lines, text_columns=2)

    growth = "operations", "time", "memory"
    lines = [[*_cells(r, (*key, "grown")), *(f"{r[name]:.1f}x" for name in growth)] for r in report["scaling"]]
    print_table((*key, "grown", *growth), lines, text_columns=4)


def print_counts(records: Sequence[Record]) -> None:
    print("\nThese are counts from an emulator, not times. Each x is over the compulsory amount.")
    header = "sectors read", "sectors written", "atomic bytes", "shared passes", "conflicts", "shuffles", "all passes"
    lines = []
    for record in records:
        for index, launch in enumerate(record["launches"]):
            kernel = shorten(launch["kernel"], _KERNEL_COLUMNS, placeholder=" ...")
            lines.append(["" if index else _title(record), kernel, *_of_a_kernel(launch)])
    print_table(("row", "kernel", *header), lines, text_columns=2)

    ratios = "reads", "stores", "atomics", "passes"
    lines = [
        [_title(r), str(len(r["launches"])), r["copies"], *(f"{r['ratios'][name]:.2f}x" for name in ratios)]
        for r in records
        if r["launches"]
    ]
    print_table(("whole pass", "launches", "copies", *ratios), lines, text_columns=1)
    for record in records:
        if not record["launches"]:
            print(f"{_title(record)} has no counts, since it ran {', '.join(record['kernels']) or 'no kernel'}")


def _title(record: Record) -> str:
    flipped = [f"with {record['flipped']} flipped"] if record["flipped"] else []
    return " ".join([*_cells(record, ("op", "row", "dtype", "layout", "pass")), *flipped])


def _of_a_kernel(launch: Record) -> list[str]:
    """A kernel's compulsory bytes are those that it touches."""

    def over(name: str, unit: int, *touched: str) -> str:
        compulsory = sum(launch[each] for each in touched)
        return f"{launch[name]:,} ({launch[name] * unit / compulsory:.2f}x)" if compulsory else f"{launch[name]:,}"

    return [
        over("sectors_read", SECTOR_BYTES, "bytes_read"),
        over("sectors_written", SECTOR_BYTES, "bytes_written"),
        over("atomic_bytes", 1, "bytes_updated"),
        *(f"{launch[name]:,}" for name in ("shared_passes", "bank_conflicts", "shuffles")),
        over("passes", PASS_BYTES, "bytes_read", "bytes_written", "bytes_updated"),
    ]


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
            yield [*key, "accelops", *cost, "", f"{record['share_of_limit']:.0%} of {record['limit']}"]
        else:
            yield [*[""] * len(key), entry["name"], *cost, f"{entry['ratio']:.2f}x", ""]


def _choices(record: Record) -> Iterator[list[str]]:
    key = _cells(record, ("op", "row", "dtype", "layout", "pass"))
    for choice in record.get("choices", ()):
        times = _times(choice, ("usual_seconds", "flipped_seconds"), 1e3)
        yield [*key, choice["name"], str(choice["usually"]).lower(), *times, f"{choice['ratio']:.2f}x"]
